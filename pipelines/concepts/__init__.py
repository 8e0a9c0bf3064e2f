"""The jobs that train a concept detector and apply it."""
