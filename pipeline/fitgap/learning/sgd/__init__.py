"""Training by SGD or AdamW."""
