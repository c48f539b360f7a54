"""What a worker tells the coordinator of how far its data can go back. The oracle is the source itself."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from heteps.workers.keras.learner import KerasLearner
from heteps.workers.keras.reader import size
from heteps.workers.keras.sources import GeneratorSource, SequentialSource
from tests.support.keras_models import data, mlp

X, Y = data(320)
BATCH = 8


def batches():
    return ((X[at : at + BATCH], Y[at : at + BATCH]) for at in range(0, len(X), BATCH))


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH)


@pytest.mark.long
@pytest.mark.parametrize(
    ("make", "steps", "reopens"), [(batches, None, False), (dataset, None, True), (dataset, 30, False)]
)
def test_what_it_says_is_at_hand_is_kept(strategy, monkeypatch, make, steps, reopens):
    reach, said = KerasLearner.reach, []

    def checked(learner):
        said.append(reach(learner))
        assert said[-1].kept // BATCH >= min(learner._pipeline.source._reader._kept, default=0) or len(said) == 1
        return said[-1]

    for source in (SequentialSource, GeneratorSource):
        monkeypatch.setattr(source, "kept_bytes", 10 * size([np.asarray(array) for array in next(batches())]))
    monkeypatch.setattr(KerasLearner, "reach", checked)
    with strategy.scope():
        model = mlp(keras.optimizers.SGD())
    model.fit(make(), steps_per_epoch=steps, verbose=0)
    assert said[-1] == (((steps or 40) - 1 - 5) * BATCH, reopens)
