"""Solving linear models, with a certificate of how near the optimum they came."""
