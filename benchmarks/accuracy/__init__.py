"""Accuracy on Fashion-MNIST: three real unequal workers against plain Keras, and against the simulator."""
