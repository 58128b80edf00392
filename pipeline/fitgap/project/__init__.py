"""A project on disk: its paths, files and fingerprints, and the cache of its trials."""
