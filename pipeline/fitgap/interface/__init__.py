"""What `fitgap.api` needs to take data, functions and settings from a running program."""
