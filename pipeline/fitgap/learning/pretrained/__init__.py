"""Networks that timm publishes: as frozen encoders, and with their last blocks trained."""
