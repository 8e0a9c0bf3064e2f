"""Fast layers for inference."""
