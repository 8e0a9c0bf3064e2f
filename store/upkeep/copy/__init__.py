"""Merges stores and takes subsets of them. Everything is planned, and every clash found, before anything is written."""
