"""The `featshard` command: one module for each subcommand."""
