"""Accuracy on Fashion-MNIST: three real unequal workers against plain Keras in one process."""
