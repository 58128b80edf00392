"""Trains a study's trials.

`study.py` decides what to train, `runner.py` groups the trials into stacks, `fit.py` hands a stack
to Lightning, and `module.py` holds the training step.
"""
