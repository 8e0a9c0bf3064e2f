"""Caption data, metrics and models."""
