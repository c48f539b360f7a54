"""Local mode for a training loop that heteps does not own, in any framework. `torch/` and `jax/` adapt it to theirs."""
