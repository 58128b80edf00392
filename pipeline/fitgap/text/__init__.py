"""What fitgap prints and writes for people to read."""
