"""Helpers that every layer uses: files, git, the console, and text."""
