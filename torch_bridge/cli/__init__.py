"""The `torch-bridge` command: one thin module for each subcommand."""
