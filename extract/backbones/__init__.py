"""The encoders that make the grid and the global vector."""
