"""Local mode on a worker: it steps with its own optimizer, and exchanges changes of its weights in the background."""
