"""A small sample of training or validation data, in which each array of an example is summed up in one number.

Floats are added up with weights and compared with a tolerance, since their last bits may differ between processors.
Other elements are hashed first. Zeros and empty strings add nothing, so padding makes no difference.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from heteps.workers.keras.converted import Converted

Role = Literal["inputs", "labels", "sample weights"]
Numbers = NDArray[np.float64]

_MOST_EXAMPLES, _FEWEST_EXAMPLES, _MOST_NUMBERS = 512, 32, 8192  # that a sample holds
_MOST_ELEMENTS = 1024  # of one array of an example
_RUN = 64  # neighbouring elements that are taken from a wide example, so that few pages are read
_WHOLE_ELEMENTS = 1 << 21  # read from arrays in memory, over all their examples
_TEXT_COST = 16  # a string, against a number
_MOST_MAPPED_BYTES = 64 << 20
_SURE_AFTER = 4  # batches that were the same when read again
_QUANTILES = np.linspace(0, 1, 16)
_FLOAT_TOLERANCE, _EXACT_TOLERANCE = 1e-5, 1e-12
_GOLDEN = (math.sqrt(5) - 1) / 2


class Field(Struct, frozen=True):
    """One array of the examples."""

    role: Role
    path: str  # among the arrays of that role, such as "['age']"


Batch = dict[Field, NDArray[Any]]


class Summaries(Struct):
    """A matrix of numbers that stand for data, with the difference that is rounding for each column."""

    content: bytes
    tolerances: list[float]

    @classmethod
    def of(cls, numbers: Numbers, tolerances: Sequence[float]) -> "Summaries":
        return cls(numbers.astype("<f8").tobytes(), list(map(float, tolerances)))

    @property
    def numbers(self) -> Numbers:
        return np.frombuffer(self.content, "<f8").reshape(-1, len(self.tolerances))

    def differing(self, other: "Summaries", ours: Numbers, theirs: Numbers) -> NDArray[np.bool_]:
        """The columns in which these rows, taken from the two matrices, differ by more than rounding."""
        return np.asarray((np.abs(ours - theirs) > np.maximum(self.tolerances, other.tolerances)).any(axis=0))


class DataSample(Struct):
    """Some examples by position, and a summary of all that does not depend on their order."""

    fields: list[Field]
    positions: list[int]
    examples: Summaries  # a row for each position, and a column for each field
    whole: Summaries | None  # if all were read. The last two columns are all inputs together, and those with the labels
    random: list[bool] | None  # the fields that change when the data is read again. None if that is not known


class _Column(NamedTuple):
    """One field of some examples, summed up."""

    numbers: Numbers
    sizes: Numbers  # the sums of the absolute terms
    tolerance: float  # relative to those


class Sampler:
    """A collector of batches, in any order and number. Two that have seen different numbers still share examples."""

    def __init__(self) -> None:
        self.fields: list[Field] = []
        self._batches: dict[int, list[_Column]] = {}
        self._random: list[bool] = []
        self._read_again = 0

    def add(self, number: int, batch: Batch) -> None:
        """Take a batch. One that comes again shows which fields are random."""
        if not self._batches:
            self.fields, self._random = list(batch), [False] * len(batch)
        columns = [_summed(batch[field], _MOST_ELEMENTS) for field in self.fields]
        if (before := self._batches.setdefault(number, columns)) is not columns:
            self._read_again += 1
            self._random = [known or _differ(*pair) for known, *pair in zip(self._random, before, columns, strict=True)]

    def sample(self, *, whole: bool) -> DataSample | None:
        """What it has seen, which may be the `whole` data."""
        if not self._batches or not self.fields:
            return None
        by_field = zip(*self._batches.values(), strict=True)
        columns = [
            _Column(
                np.concatenate([c.numbers for c in each]), np.concatenate([c.sizes for c in each]), each[0].tolerance
            )
            for each in by_field
        ]
        positions = np.concatenate([np.arange(len(each[0].numbers)) + (n << 24) for n, each in self._batches.items()])
        if not len(positions):
            return None
        kept = np.argsort(mixed(positions.astype(np.uint64) + np.uint64(1)))[: _examples(self.fields)]
        examples = _summaries([_Column(c.numbers[kept], c.sizes[kept], c.tolerance) for c in columns])
        random = self._random if self._read_again >= _SURE_AFTER or any(self._random) else None
        summary = _whole(self.fields, columns) if whole else None
        return DataSample(self.fields, positions[kept].tolist(), examples, summary, random)


def of_arrays(arrays: Batch) -> DataSample | None:
    """A sample of arrays in memory. Its cost is bounded, and does not depend on the time."""
    length = min(map(len, arrays.values()), default=0)
    if not length:
        return None
    fields = list(arrays)
    positions = _spread(length, _examples(fields))
    if on_disk := sum(array.nbytes for array in arrays.values() if _is_mapped(array)) > _MOST_MAPPED_BYTES:
        positions = positions[_spread(len(positions), _FEWEST_EXAMPLES)]
    examples = _summaries([_summed(array, _MOST_ELEMENTS, positions) for array in arrays.values()])
    cost = length * sum(_TEXT_COST if array.dtype.kind in "OSU" else 1 for array in arrays.values())
    whole = None
    if (most := min(_WHOLE_ELEMENTS // cost, _MOST_ELEMENTS)) and not on_disk:
        whole = _whole(fields, [_summed(array[:length], most) for array in arrays.values()])
    return DataSample(fields, positions.tolist(), examples, whole, [False] * len(fields))


def mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A hash of each number, which is 0 for 0."""
    numbers = numbers * np.uint64(0x9E3779B97F4A7C15)
    return (numbers ^ numbers >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)


def _is_mapped(array: Any) -> bool:
    return isinstance(array, np.memmap) or (isinstance(array, np.ndarray | Converted) and _is_mapped(array.base))


def _examples(fields: Sequence[Field]) -> int:
    return max(min(_MOST_NUMBERS // len(fields), _MOST_EXAMPLES), _FEWEST_EXAMPLES)


def _spread(length: int, most: int) -> NDArray[np.intp]:
    """An index from each of `most` equal parts of a range, at no regular distance, and with both ends if many."""
    if length <= most:
        return np.arange(length)
    parts = np.arange(most)
    indices = ((parts + (0.5 + parts * _GOLDEN) % 1) * length / most).astype(np.intp)
    if most >= _FEWEST_EXAMPLES:
        indices[[0, -1]] = 0, length - 1
    return np.unique(indices)


def _summed(array: NDArray[Any], most: int, rows: NDArray[np.intp] | None = None) -> _Column:
    """A number for each example, from at most `most` of its elements."""
    if isinstance(array, Converted):
        array, rows = array[slice(None) if rows is None else rows], None
    array = array[:, None] if array.ndim == 1 else array
    width = math.prod(array.shape[1:])
    run = _RUN if most == _MOST_ELEMENTS and width > _RUN * most else 1
    columns = (_spread(width // run, most // run)[:, None] * run + np.arange(run)).ravel()
    if len(columns):
        elements = array[slice(None) if rows is None else rows[:, None], *np.unravel_index(columns, array.shape[1:])]
    else:
        elements = np.zeros((len(array if rows is None else rows), 0))
    tolerance = _EXACT_TOLERANCE
    if elements.dtype.kind in "OSU":
        hashes = [zlib.crc32(each if isinstance(each, bytes) else str(each).encode()) for each in elements.flat]
        numbers = np.reshape(hashes, elements.shape) / 2.0**32
    elif elements.dtype.kind in "biu":
        numbers = (mixed(elements.astype(np.int64).view(np.uint64)) >> np.uint64(32)) / 2.0**32
    else:
        tolerance = _FLOAT_TOLERANCE if elements.dtype.itemsize >= 4 else 1e-2
        numbers = elements.real.astype(np.float64)
        numbers[~np.isfinite(numbers)] = _GOLDEN
    weights = 1 + columns * _GOLDEN % 1
    return _Column(np.einsum("ij,j->i", numbers, weights), np.einsum("ij,j->i", np.abs(numbers), weights), tolerance)


def _differ(one: _Column, other: _Column) -> bool:
    same = one.numbers.shape == other.numbers.shape
    return not (same and (np.abs(one.numbers - other.numbers) <= one.tolerance * one.sizes).all())


def _summaries(columns: Sequence[_Column]) -> Summaries:
    tolerances = [column.tolerance * column.sizes.max() for column in columns]
    return Summaries.of(np.stack([column.numbers for column in columns], axis=1), tolerances)


def _whole(fields: Sequence[Field], columns: Sequence[_Column]) -> Summaries:
    """The mean and quantiles of each column, and of sums of columns: those change if fields are paired differently."""
    scales = [(1 + index * _GOLDEN % 1) / (column.sizes.mean() or 1.0) for index, column in enumerate(columns)]
    tolerances = [column.tolerance * column.sizes.max() for column in columns]
    numbers = [column.numbers for column in columns]
    for roles in (("inputs",), ("inputs", "labels")):
        chosen = [index for index, field in enumerate(fields) if field.role in roles]
        numbers.append(sum((numbers[index] * scales[index] for index in chosen), np.zeros_like(numbers[0])))
        tolerances.append(2 * sum(tolerances[index] * scales[index] for index in chosen))
    ranks = (_QUANTILES * (len(numbers[0]) - 1)).astype(np.intp)
    return Summaries.of(np.array([[each.mean(), *np.sort(each)[ranks]] for each in numbers]).T, tolerances)
