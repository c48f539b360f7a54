"""The convergence benchmark: speed-up at equal quality, with real gradients on the simulated cluster."""
