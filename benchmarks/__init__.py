"""Measures fitgap, beside its peers where it has them. `python -m benchmarks` runs the cases."""

# Importing fitgap turns off MLflow's telemetry, which must happen before MLflow is imported.
import fitgap  # noqa: F401
