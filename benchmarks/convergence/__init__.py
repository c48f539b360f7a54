"""Accuracy as workers multiply: real gradients on the simulated cluster."""
