"""The adapter for a PyTorch script's own loop. It uses no private name of PyTorch, and no TensorFlow."""
