"""Turns trained trials into numbers. It writes no sentence and draws nothing.

Start with `claim`, which computes the error that may be claimed, and `summary`, which collects all
that the report, MLflow, the gate and the Python interface show.
"""
