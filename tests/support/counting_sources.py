"""The sources of `fit` in the simulator: each simulated worker gets its batches from a real `InputPipeline`.

Every kind of data holds the numbers of the examples, so the counters show which were really trained on.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from msgspec.structs import replace

from heteps.testing import script
from heteps.workers import randomness
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.input_pipeline import InputPipeline
from heteps.workers.keras.sources import GeneratorSource, SequentialSource
from heteps.workers.tensorflow.backend import Files, TensorFlowBackend
from heteps.workers.trainer import Loaded

FILES = 6
TWO_BATCHES = 1600  # bytes: with so few kept, most leases that a fault has left must open the data again


class Shuffling(keras.utils.PyDataset):
    """Shuffles itself, and draws for each batch, both from NumPy's global generator."""

    def __init__(self, examples, batch):
        super().__init__()
        self.rows = np.arange(examples).reshape(-1, batch)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], np.random.rand(len(self.rows[index]))

    def on_epoch_end(self):
        self.rows = np.random.permutation(self.rows.ravel()).reshape(self.rows.shape)


def shuffled(examples, batch):
    """One epoch's batches, all in the same array."""
    rows = np.empty(batch, np.int64)
    for rows[:] in np.random.permutation(examples).reshape(-1, batch):
        yield rows, rows


def endless(examples, batch):
    while True:
        yield from shuffled(examples, batch)


def numbers(*bounds):
    rows = np.arange(*bounds)
    return tf.data.Dataset.from_tensor_slices((rows, rows))


def from_generator(examples, batch):
    spec = tf.TensorSpec([batch], tf.int64)
    copies = lambda: ((rows.copy(), rows.copy()) for rows, _ in shuffled(examples, batch))  # noqa: E731
    return tf.data.Dataset.from_generator(copies, output_signature=(spec, spec))


def files(examples):
    size = examples // FILES
    return Files(
        list(map(str, range(0, examples, size))), lambda path: numbers(int(path), int(path) + size).shuffle(size)
    )


KINDS = {  # the arguments of `fit`, for a number of examples and a batch size
    "arrays": lambda n, b: {"x": np.arange(n), "y": np.arange(n), "batch_size": b},
    "PyDataset": lambda n, b: {"x": Shuffling(n, b)},
    "Dataset": lambda n, b: {"x": numbers(n).batch(b)},
    "reshuffling Dataset": lambda n, b: {"x": numbers(n).shuffle(n).batch(b).shuffle(4, seed=1)},
    "cached Dataset": lambda n, b: {"x": numbers(n).shuffle(n).batch(b).cache()},
    "Dataset of unknown length": lambda n, b: {"x": from_generator(n, b).unbatch().shuffle(b).batch(b)},
    "steps_per_epoch": lambda n, b: {"x": numbers(n).shuffle(n).repeat().batch(b), "steps_per_epoch": n // b},
    "generator": lambda n, b: {"x": endless(n, b), "steps_per_epoch": n // b},
    "files": lambda n, b: {"x": files(n), "batch_size": b},
}


@contextmanager
def counting_source(kind, *, generator_bytes=GeneratorSource.kept_bytes):
    """Within it, simulated jobs train on that kind of data. What it gives counts the leases that went `back`.

    Files are leased in async mode, whatever the job asks for.
    """
    seen, backend, rows_of = SimpleNamespace(back=0), TensorFlowBackend(None), {}
    stock_init, running, pipelines = script.Script.__init__, [], []

    def init(self, members, spec, *arguments, **settings):
        if kind == "files" and spec.mode.name != "local":
            spec.mode = replace(spec.mode, name="async", max_staleness=None)
        running[:] = [spec]
        stock_init(self, members, spec, *arguments, **settings)

    class WithPipeline:
        """All simulated workers are in one process, so each puts its own script's streams in place for each call."""

        def __init__(self, worker, learner, *arguments):
            super().__init__(worker, learner, *arguments)
            (spec,) = running
            with randomness.seeded("the job's seed"):
                given = FitArguments(**KINDS[kind](spec.examples, spec.reference))
                self.pipeline = InputPipeline(backend, SimpleNamespace(worker=worker, session=worker.session), given)
                self.streams = randomness.states()
            pipelines.append(self.pipeline)
            learner.load_batch = self.load_batch

        def open_epoch(self, signature, seed, payload):
            with randomness.continued(self.streams):
                proposal = self.pipeline.propose(signature)
            epoch = yield from super().open_epoch(signature, proposal[0], replace(payload, fingerprint=proposal[1]))
            with randomness.continued(self.streams):
                self.pipeline.begin(epoch)
            self.furthest = 0
            return epoch

        def run(self, epoch):
            result = yield from super().run(epoch)
            with randomness.continued(self.streams):
                self.pipeline.source.pause()
                self.pipeline.end(epoch)
            return result

        def load_batch(self, batch):
            seen.back += batch.start < self.furthest
            self.furthest = batch.start
            with randomness.continued(self.streams), self.pipeline.streams.own():
                arrays = self.pipeline.take(batch)
            if arrays is None:
                return None
            rows_of[batch.epoch] = arrays[0]
            return Loaded(self.pipeline.source.taken, len(arrays[0]), self.pipeline.source.inexact)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("Trainer", "LocalTrainer"):
            patch.setattr(script, name, type(name, (WithPipeline, getattr(script, name)), {}))
        patch.setattr(script.Script, "__init__", init)
        patch.setattr(script.Script, "indices", lambda self, batch: rows_of[batch.epoch])
        patch.setattr(SequentialSource, "kept_bytes", TWO_BATCHES)
        patch.setattr(GeneratorSource, "kept_bytes", generator_bytes)
        try:
            yield seen
        finally:
            with randomness.branched("unused"):
                for pipeline in pipelines:  # or their iterators' threads would pile up until they are collected
                    pipeline.close()
