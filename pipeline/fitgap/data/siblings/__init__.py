"""Finds images that show the same thing, and keeps them together. See docs/siblings.md."""
