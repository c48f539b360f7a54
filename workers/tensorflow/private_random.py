"""The private parts of TensorFlow that decide what it draws at random. A test names the one that has moved."""

import random
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import dataset_pb2, tensor_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import random_seed

_SAMPLES_A_DRAW = 2  # an iterator takes two seeds


class OperationSeeds:
    """A source of seeds for the random operations that the script has given none.

    It stands in for `tf.random.set_seed`, under which the operations in a dataset's `map` draw the same numbers in
    every epoch, and those in a step the same on every worker.
    """

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._eager = self._under_global_seed = False
        self._stock, random_seed.get_seed = random_seed.get_seed, self._get_seed

    def seed(self, seed: int, *, eager: bool, under_global_seed: bool) -> None:
        """Seed the operations that run eagerly while the script has no global seed, and all while it has one."""
        self._random.seed(seed)
        self._eager, self._under_global_seed = eager, under_global_seed

    def state(self) -> tuple[Any, bool, bool]:
        return self._random.getstate(), self._eager, self._under_global_seed

    def restore(self, state: tuple[Any, bool, bool]) -> None:
        generator, self._eager, self._under_global_seed = state
        self._random.setstate(generator)

    def has_global_seed(self) -> bool:
        return context.global_seed() is not None

    def _get_seed(self, op_seed: Any) -> Any:
        seeds = self._under_global_seed if self.has_global_seed() else self._eager and tf.executing_eagerly()
        return self._stock(self._random.getrandbits(31) if seeds and op_seed is None else op_seed)


@cache
def operation_seeds() -> OperationSeeds:
    return OperationSeeds()


def stages(dataset: Any) -> Iterator[Any]:
    """A dataset and all that it is made from, each once."""
    seen, waiting = set(), [dataset]
    while waiting:
        if id(stage := waiting.pop()) not in seen:
            seen.add(id(stage))
            waiting += stage._inputs()
            yield stage


def cache_file(stage: Any) -> bytes | None:
    """The file of a stage that is a `cache`, which is empty for one in memory. None for any other stage."""
    return bytes(stage._filename.numpy()) if type(stage).__name__ == "CacheDataset" else None


def runs_a_generator(dataset: Any) -> bool:
    """Whether a dataset has a stage of `from_generator`."""
    graphs = (each.function.graph for stage in stages(dataset) for each in stage._functions())
    return any(operation.type == "GeneratorDataset" for graph in graphs for operation in graph.get_operations())


def reshuffles(stage: Any) -> bool:
    """Whether a stage draws new seeds for each iterator."""
    return bool(getattr(stage, "_reshuffle_each_iteration", False) or getattr(stage, "_rerandomize", False))


def set_draws(stage: Any, count: int) -> None:
    """Have a stage that reshuffles go on as after `count` draws. Restoring one iterator does that."""
    part, values, rest = _template(shuffles=hasattr(stage, "_buffer_size"))
    edited = tensor_pb2.VariantTensorDataProto(type_name=part.type_name, metadata=part.metadata)
    edited.tensors.extend(tf.make_tensor_proto(value, tf.int64) for value in (count * _SAMPLES_A_DRAW, *values[1:]))
    first = tensor_pb2.TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=[edited])
    state = tf.stack([_parsed(first), *rest])
    iterator = _iterator(stage)
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=state)


@cache
def _template(*, shuffles: bool) -> tuple[Any, Sequence[int], Sequence[Any]]:
    """The state of an iterator that has read nothing: its first part, the values in that, and the other parts."""
    datasets = tf.data.Dataset
    stage = datasets.range(1).shuffle(1, 1) if shuffles else datasets.random(1, rerandomize_each_iteration=True)
    iterator = _iterator(stage)
    first, *rest = tf.unstack(tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource))
    return _part(first), _values(_part(first)), rest


def _iterator(stage: Any) -> Any:
    """An iterator with no stage of TensorFlow's own on top. It reads nothing until it is asked to."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_warm_start = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return iter(stage.with_options(options))


def _part(variant: Any) -> Any:
    content = tensor_pb2.TensorProto.FromString(tf.io.serialize_tensor(variant).numpy()).tensor_content
    length_bytes = next(index for index, byte in enumerate(content, 1) if byte < 0x80)
    return tensor_pb2.VariantTensorDataProto.FromString(content[length_bytes:])


def _values(part: Any) -> list[int]:
    (compressed,) = part.tensors
    components = dataset_pb2.CompressedElement.FromString(compressed.variant_val[0].metadata).component_metadata
    types = [component.dtype for component in components]
    values = tf.raw_ops.UncompressElement(
        compressed=_parsed(compressed), output_types=types, output_shapes=[None] * len(types)
    )
    return [int(value) for value in values]


def _parsed(proto: Any) -> Any:
    return tf.io.parse_tensor(proto.SerializeToString(), tf.variant)
