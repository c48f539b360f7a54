"""The `heteps` command: one module for each subcommand."""
