"""The places where a store can be kept."""
