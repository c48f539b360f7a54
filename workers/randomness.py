"""The global random generators of Python, NumPy and the frameworks, on which a job's workers agree or differ.

Workers must draw the same split, and so start from the job's seed. They must draw different dropout masks, and so
each has a stream of its own while it trains. This module imports no library: it handles those that the script has.
"""

import random
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

States = dict[str, Any]  # by the name of a library's module

SCRIPTS = ("random", "numpy.random")  # what a script's own code for its data draws from


class _Library(ABC):
    """A library's global generator. Each method is given the library's module."""

    @abstractmethod
    def state(self, module: Any) -> Any: ...

    @abstractmethod
    def restore(self, module: Any, state: Any) -> None: ...

    @abstractmethod
    def seed(self, module: Any, seed: int, *, shared: bool) -> None:
        """Start a stream, which other workers have too if it is `shared`."""

    @abstractmethod
    def checksum(self, module: Any) -> int:
        """A number that stands for the present state."""

    def start(self, module: Any, seed: int) -> None:
        """Give it the job's seed, and note from now on whether the script seeds it."""
        self.seed(module, seed, shared=True)

    def diverge(self, module: Any, seed: int) -> None:
        """Start a stream of this worker's own, which lasts until the script seeds it."""
        self.seed(module, seed, shared=False)

    @abstractmethod
    def seeded_by_script(self, module: Any) -> bool:
        """Whether the script has seeded it since `start`."""


class _Python(_Library):
    """The module `random`. Keras draws its layers' seeds from it."""

    _stock_seed, _seeded = staticmethod(random.seed), False

    def state(self, module: Any) -> Any:
        return module.getstate()

    def restore(self, module: Any, state: Any) -> None:
        module.setstate(state)

    def seed(self, module: Any, seed: int, *, shared: bool) -> None:
        self._stock_seed(seed)

    def checksum(self, module: Any) -> int:
        return hash(module.getstate()[1])

    def start(self, module: Any, seed: int) -> None:
        def noting(a: Any = None, version: int = 2) -> None:  # its state does not tell who has seeded it
            self._seeded = True
            self._stock_seed(a, version)

        self._stock_seed(seed)
        module.seed = noting

    def seeded_by_script(self, module: Any) -> bool:
        return self._seeded


class _NumPy(_Library):
    """NumPy's legacy generator, which scikit-learn and pandas use too. No `default_rng()` draws from it."""

    _origin: Any = None

    def state(self, module: Any) -> Any:
        return module.get_state(legacy=False)

    def restore(self, module: Any, state: Any) -> None:
        module.set_state(state)

    def seed(self, module: Any, seed: int, *, shared: bool) -> None:
        module.set_state(type(module.get_bit_generator())(seed).state | {"has_gauss": 0, "gauss": 0.0})

    def checksum(self, module: Any) -> int:
        state = self.state(module)
        following = module.get_bit_generator().random_raw(2)
        self.restore(module, state)
        return zlib.crc32(following)

    def start(self, module: Any, seed: int) -> None:
        self._origin = module.SeedSequence(seed)
        module.set_bit_generator(module.MT19937(self._origin))

    def seeded_by_script(self, module: Any) -> bool:
        return module.get_bit_generator().seed_seq is not self._origin


class _TensorFlow(_Library):
    """The seeds that TensorFlow gives to random operations that have none."""

    @property
    def _seeds(self) -> Any:
        return import_module("heteps.workers.tensorflow.private_random").operation_seeds()

    def state(self, module: Any) -> Any:
        return self._seeds.state()

    def restore(self, module: Any, state: Any) -> None:
        self._seeds.restore(state)

    def seed(self, module: Any, seed: int, *, shared: bool) -> None:
        self._seeds.seed(seed, eager=shared, under_global_seed=True)

    def checksum(self, module: Any) -> int:
        return 0  # the script's global seed goes into each operation by itself

    def start(self, module: Any, seed: int) -> None:
        self._seeds.seed(seed, eager=True, under_global_seed=False)

    def diverge(self, module: Any, seed: int) -> None:
        self._seeds.seed(seed, eager=False, under_global_seed=False)

    def seeded_by_script(self, module: Any) -> bool:
        return bool(self._seeds.has_global_seed())


class _PyTorch(_Library):
    """PyTorch's generators for the CPU, and for the GPUs once it uses any."""

    _given = 0

    def state(self, module: Any) -> Any:
        return module.get_rng_state(), self._given, [each.get_state() for each in module.cuda.default_generators]

    def restore(self, module: Any, state: Any) -> None:
        module.set_rng_state(state[0])
        self._given = state[1]
        for generator, saved in zip(module.cuda.default_generators, state[2], strict=False):
            generator.set_state(saved)

    def seed(self, module: Any, seed: int, *, shared: bool) -> None:
        self._given = seed
        for generator in (module.default_generator, *module.cuda.default_generators):
            generator.manual_seed(seed)

    def checksum(self, module: Any) -> int:
        return zlib.crc32(bytes(module.get_rng_state().tolist()))

    def start(self, module: Any, seed: int) -> None:
        self._given = seed
        module.manual_seed(seed)

    def seeded_by_script(self, module: Any) -> bool:
        return bool(module.initial_seed() != self._given)


LIBRARIES: Mapping[str, _Library] = {
    "random": _Python(),
    "numpy.random": _NumPy(),
    "tensorflow": _TensorFlow(),
    "torch": _PyTorch(),
}
_job_seeds: dict[str, int] = {}  # of the libraries that a launcher has seeded
_diverged: set[str] = set()


def start(name: str, seed: int) -> None:
    """Give a library that has just been imported the job's seed."""
    LIBRARIES[name].start(sys.modules[name], seed)
    _job_seeds[name] = seed


def launched() -> bool:
    """Whether a launcher has given this process the job's seed."""
    return bool(_job_seeds)


def left_to_heteps() -> list[str]:
    """The libraries that have the job's seed, and that the script has not seeded itself."""
    return [name for name in _job_seeds if not LIBRARIES[name].seeded_by_script(sys.modules[name])]


def converge(point: int) -> None:
    """Make all workers agree again, at this point of their script, on the libraries that are left to heteps."""
    _diverged.clear()
    for name in left_to_heteps():
        LIBRARIES[name].start(sys.modules[name], _mixed(_job_seeds[name], point))


def diverge(key: object, *, again: bool = False) -> bool:
    """Branch for good the libraries that are left to heteps, once or `again`. Returns whether there were any."""
    if not again and _diverged == _job_seeds.keys():
        return False
    names = [name for name in left_to_heteps() if again or name not in _diverged]
    _diverged.update(_job_seeds)
    for name, checksum in checksums(names).items():
        LIBRARIES[name].diverge(sys.modules[name], _mixed(name, checksum, key))
    return bool(names)


def states(names: Collection[str] = LIBRARIES) -> States:
    return {name: LIBRARIES[name].state(sys.modules[name]) for name in names if sys.modules.get(name)}


def restore(saved: States) -> None:
    for name, state in saved.items():
        if module := sys.modules.get(name):  # none is left when a generator is closed as Python exits
            LIBRARIES[name].restore(module, state)


def checksums(names: Collection[str] = LIBRARIES) -> dict[str, int]:
    return {name: LIBRARIES[name].checksum(sys.modules[name]) for name in names if sys.modules.get(name)}


def branch(key: object, names: Collection[str] = LIBRARIES) -> None:
    """Go on with new streams, which follow from the present ones and the `repr` of `key`."""
    for name, checksum in checksums(names).items():
        LIBRARIES[name].seed(sys.modules[name], _mixed(name, checksum, key), shared=False)


@contextmanager
def branched(key: object, names: Collection[str] = LIBRARIES) -> Iterator[None]:
    """Draw from a `branch` for a while, and leave the present streams as they are."""
    with _kept(names):
        branch(key, names)
        yield


@contextmanager
def seeded(key: object) -> Iterator[None]:
    """Draw for a while from streams that depend on `key` alone, and so are the same on every worker."""
    with _kept(LIBRARIES) as names:
        for name in names:
            LIBRARIES[name].seed(sys.modules[name], _mixed(name, key), shared=True)
        yield


@contextmanager
def continued(stream: States) -> Iterator[None]:
    """Draw for a while from these states, which are then updated."""
    with _kept(stream):
        restore(stream)
        try:
            yield
        finally:
            stream.update(states(stream))


@contextmanager
def _kept(names: Collection[str]) -> Iterator[States]:
    before = states(names)
    try:
        yield before
    finally:
        restore(before)


def _mixed(*values: object) -> int:
    return random.Random(repr(values)).getrandbits(62)
