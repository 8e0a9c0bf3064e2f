"""The captioners: a file for each family, listed in `registry`."""
