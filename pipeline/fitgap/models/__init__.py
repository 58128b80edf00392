"""Networks, features and the objective. The code that trains them is in `fitgap.training`."""
