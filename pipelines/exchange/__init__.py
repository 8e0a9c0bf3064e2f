"""The jobs that bring arrays into a store, and take them out."""
