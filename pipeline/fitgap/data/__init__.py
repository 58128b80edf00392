"""Sources, decoding and splitting."""
