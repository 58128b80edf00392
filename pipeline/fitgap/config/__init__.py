"""params.yaml as typed objects, the project's paths, and the user's code."""
