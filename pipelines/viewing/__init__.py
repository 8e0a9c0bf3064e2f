"""Showing people what is stored."""
