"""The job that captions images."""
