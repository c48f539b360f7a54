"""The worker's side: the NumPy client, and in `keras` the only code that uses TensorFlow."""
