"""`heteps simulate` against real runs."""
