"""`heteps run`: a cluster of processes on this machine."""
