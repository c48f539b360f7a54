"""A wait within each step of a Keras model, which stands for a GPU."""

import time
from typing import Any

import tensorflow as tf


def pace(model: Any, seconds_an_example: float) -> None:
    """Make each `train_step` last so long. The real arithmetic runs during the wait, on a second inter-op thread."""
    train_step = model.train_step

    def wait(began: float, examples: int) -> None:
        time.sleep(max(began + examples * seconds_an_example - time.time(), 0))

    def paced(data: Any) -> Any:
        began = tf.timestamp()
        tf.numpy_function(wait, [began, tf.shape(data[0])[0]], [])
        with tf.control_dependencies([began]):
            data = tf.nest.map_structure(lambda each: each if each is None else tf.identity(each), data)
        return train_step(data)

    model.train_step = paced
