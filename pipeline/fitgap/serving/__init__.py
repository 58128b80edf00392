"""Predicting with a study's delivered model, and exporting it. Needs neither Lightning nor DVC."""
