"""Running work, in this process or on Ray."""
