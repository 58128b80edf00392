"""Networks, features and the objective. Nothing here trains."""
