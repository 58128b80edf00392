"""Intervals, selection and diagnosis: arrays in, numbers out."""
