"""The `asynctrt` command: one module for each subcommand."""
