"""The comparison with plain Keras, on any back end."""

from contextlib import nullcontext

import keras
import numpy as np


def both(strategy, build, train):
    """Plain Keras's model and heteps's, built from one seed and trained by `train`."""
    models = []
    for scope in (nullcontext(), strategy.scope()):
        keras.utils.set_random_seed(1)
        with scope:
            models.append(build())
        train(models[-1])
    return models


def assert_same(plain, ours):
    for expected, found in zip(plain.weights, ours.weights, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5, rtol=0, err_msg=found.path)
    for expected, found in zip(plain.optimizer.variables, ours.optimizer.variables, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5, rtol=1e-4, err_msg=found.path)
    assert ours.history.epoch == plain.history.epoch
    assert ours.history.history.keys() == plain.history.history.keys()
    for name, expected in plain.history.history.items():
        np.testing.assert_allclose(ours.history.history[name], expected, atol=1e-5, err_msg=name)
