"""Training data as arrays, from which any rows can be taken."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from heteps.errors import HetepsError, Unsupported
from heteps.workers.keras import private


def check_arrays(x: Any) -> None:
    if x is None or not private.are_arrays(x):
        kind = "tf.data.Dataset" if isinstance(x, tf.data.Dataset) else type(x).__name__
        kind = "PyDataset" if isinstance(x, keras.utils.PyDataset) else kind
        raise Unsupported(f"a {kind} as training data", "Give `fit` arrays, or a tuple or dict of arrays.")


class ArrayFeed:
    def __init__(self, x: Any, y: Any, sample_weight: Any, class_weight: Any) -> None:
        self._nested = keras.tree.lists_to_tuples(private.packed_arrays(x, y, sample_weight, class_weight))
        leaves = [leaf for leaf in keras.tree.flatten(self._nested) if leaf is not None]
        if not all(isinstance(leaf, np.ndarray | tf.Tensor) for leaf in leaves):
            raise Unsupported("sparse or ragged training data", "Give `fit` dense arrays.")
        self._arrays = [np.asarray(leaf) for leaf in leaves]
        self.size = len(self._arrays[0])
        if not self.size:
            raise HetepsError("The training data has no examples.")
        self.specs = [tf.TensorSpec((None, *first.shape[1:]), first.dtype) for first in self.take(np.arange(1))]

    def take(self, rows: NDArray[np.intp]) -> list[Any]:
        """One tensor for each of `specs`."""
        return [private.tensor(array[rows]) for array in self._arrays]

    def nest(self, tensors: list[Any]) -> Any:
        """Those tensors in the structure that `train_step` expects."""
        rest = iter(tensors)
        leaves = [None if leaf is None else next(rest) for leaf in keras.tree.flatten(self._nested)]
        return keras.tree.pack_sequence_as(self._nested, leaves)
