"""Checking, comparing, tidying and copying stores."""
