"""A model that NumPy really computes, for the case that no sleep paces."""

import time

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

WIDTH = 500
_REPEATS = 16  # of each example, as the tokens of a sequence are


def gradient(weights: Floats, examples: int) -> Floats:
    """Of one tanh layer, whose outputs are to be small."""
    x = np.full((examples * _REPEATS, WIDTH), 0.01, np.float32)
    y = np.tanh(x @ weights.reshape(WIDTH, -1))
    return np.asarray(x.T @ (y * (1 - y * y) / len(x)), np.float32).ravel()


def speed(parameters: int, examples: int, seconds: float) -> float:
    """Examples a second, with no job, as a user would measure it."""
    weights, steps, start = np.ones(parameters, np.float32), 0, time.monotonic()
    while (passed := time.monotonic() - start) < seconds:
        gradient(weights, examples)
        steps += 1
    return steps * examples / passed
