"""What the command line does: init, fit, retrain, gate and upkeep."""
