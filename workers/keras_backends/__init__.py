"""Keras on its PyTorch and JAX back ends, which train in local mode and need no TensorFlow."""
