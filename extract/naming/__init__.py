"""Regions that are pooled from a grid, and named by their similarity to text."""
