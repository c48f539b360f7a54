"""`heteps run`: a cluster of processes, on this machine or on Ray."""
