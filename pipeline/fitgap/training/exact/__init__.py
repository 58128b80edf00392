"""Solves linear models exactly, with a bound on their distance from the optimum."""
