"""`optimizer: exact`: takes linear models to their optimum. docs/methods/solver.md explains it.

`problem.py` has the objective and its gradient, `lbfgs.py` minimises it, `duality_gap.py` bounds
the distance from the optimum, and `module.py` runs all that in Lightning.
"""
