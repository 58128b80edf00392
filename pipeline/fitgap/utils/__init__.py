"""Plumbing that every layer uses: files, the console, and text."""
