"""Using a delivered model. Needs neither Lightning nor DVC."""
