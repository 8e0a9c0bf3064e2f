"""The files that a store consists of, and what their bytes mean."""
