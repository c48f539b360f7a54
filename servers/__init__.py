"""Shards, and the server process that holds them. Nothing here imports TensorFlow or runs user code."""
