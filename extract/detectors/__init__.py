"""The models that make regions."""
