"""One short module a DVC stage: read, call, write."""
