"""Decides whether a newly trained model replaces the champion in MLflow's registry."""
