# SHIM fitgap.analysis.forecast -> fitgap.analysis.evidence (the whole file)
from fitgap.analysis.evidence import forecast_errors as forecasts  # noqa: F401
