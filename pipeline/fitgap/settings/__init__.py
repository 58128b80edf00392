"""params.yaml as typed objects, and the user's own code that it names."""
