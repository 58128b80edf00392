"""The same work without fitgap, as a competent user would write it. Each is a program."""
