"""`heteps run --on ray` on a real Ray cluster of several nodes, all on this machine."""
