"""The fingerprint of a worker, and what it means if that differs from the chief's."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from heteps.errors import listed
from heteps.workers.keras.fingerprint.samples import DataSample, Field, Numbers

_Mask = NDArray[np.bool_]

_FEWEST_REPEATS = 4  # times that each label must come back, on average, before they are taken to be renumbered

_SEED_IT = (
    "a split or a shuffle with no seed, as from np.random.default_rng(), or files that are listed in no fixed order. "
    "Seed it, sort the list, or share the chief's with strategy.broadcast."
)
_SORT_IT = (
    "a set, a list of files, or a random part of the data. Sort it, or share the chief's with strategy.broadcast."
)


class TableSample(Struct):
    """What stands for a layer's lookup table, or for floats that it has adapted and does not hold as weights."""

    layer: str
    holds: str  # in words
    checksum: int  # of a table. For floats, their number
    floats: list[float] = []


class Fingerprint(Struct):
    """What a worker declares of its data, and of its model's state that is no weight. Checkpoints store the chief's."""

    tables: list[TableSample] = []
    training: DataSample | None = None
    validation: DataSample | None = None
    files: int | None = None  # a checksum of the names of those that are leased


class Difference(NamedTuple):
    """Something in which two workers differ."""

    what: str  # a subject and its verb
    advice: str  # the likely cause and the way out
    wrong: bool  # whether the job's result would be


def differences(ours: Fingerprint, chiefs: Fingerprint) -> list[Difference]:
    """All differences, of which the first is the gravest."""
    found = _of_tables(ours, chiefs)
    training, validation = _compare(ours.training, chiefs.training), _compare(ours.validation, chiefs.validation)
    for name, each in (("training", training), ("validation", validation)):
        if each.relabelled:
            what = f"the labels of the same {name} inputs differ"
            found.append(Difference(what, f"The likely cause is labels that are numbered from {_SORT_IT}", True))
    other_files = None not in (ours.files, chiefs.files) and ours.files != chiefs.files
    if validation.fields and not (validation.relabelled or validation.reordered):
        # A part of the data cannot tell another order from other examples. But another split changes both sides.
        wrong = validation.certain or (not validation.random and (bool(training.fields) or other_files))
        what = f"the validation data differ in their {_named(validation.fields)}"
        harm = "One worker may train on examples that another validates on."
        found.append(Difference(what, f"{harm} The likely cause is {_SEED_IT}", wrong))
    if other_files or (training.fields and not training.relabelled):
        where = "order" if training.reordered else "files" if other_files else _named(training.fields)
        harm = "Unless they are sampled on purpose, an epoch repeats some examples and misses others."
        found.append(
            Difference(
                f"the training examples differ in their {where}", f"{harm} The likely cause is {_SEED_IT}", False
            )
        )
    return sorted(found, key=lambda difference: not difference.wrong)


def _of_tables(ours: Fingerprint, chiefs: Fingerprint) -> list[Difference]:
    """Tables are matched by position, since names may differ. If one worker has more, those of one name are."""
    if len(ours.tables) == len(chiefs.tables):
        differing = [own for own, other in zip(ours.tables, chiefs.tables, strict=True) if not _close(own, other)]
    else:
        named = (own for own in ours.tables if any(own.layer == other.layer for other in chiefs.tables))
        differing = [own for own in named if not any(_close(own, other) for other in chiefs.tables)]
    advice = f"One input would mean different things. The likely cause is that it was made from {_SORT_IT}"
    return [Difference(f"the layer '{each.layer}' differs in its {each.holds}", advice, True) for each in differing]


def _close(ours: TableSample, theirs: TableSample) -> bool:
    scale = max(filter(np.isfinite, map(abs, ours.floats)), default=0.0)
    same_kind = (ours.holds, ours.checksum) == (theirs.holds, theirs.checksum)
    return same_kind and np.allclose(ours.floats, theirs.floats, 0, 1e-5 * scale, equal_nan=True)


class _Comparison(NamedTuple):
    """How two samples of the same data differ."""

    fields: tuple[Field, ...] = ()  # those that do
    relabelled: bool = False  # the inputs are the same, and their labels are not
    reordered: bool = False  # the examples are the same
    certain: bool = False  # the examples are not the same
    random: bool = False  # all fields change whenever the data is read


def _compare(ours: DataSample | None, theirs: DataSample | None) -> _Comparison:
    if not (ours and theirs):
        return _Comparison()
    if ours.fields != theirs.fields:
        common = set(ours.fields) & set(theirs.fields)
        return _Comparison(tuple(field for field in (*ours.fields, *theirs.fields) if field not in common))
    return _SamplePair(ours, theirs).compare()


class _SamplePair:
    """Two workers' samples with the same fields. Each mask here has an element for each field."""

    def __init__(self, ours: DataSample, theirs: DataSample) -> None:
        self._fields = ours.fields
        self._inputs = np.array([field.role == "inputs" for field in ours.fields])
        self._labels = np.array([field.role == "labels" for field in ours.fields])
        _, here, there = np.intersect1d(ours.positions, theirs.positions, return_indices=True)
        self._mine, self._other = ours.examples.numbers[here], theirs.examples.numbers[there]
        self._differs = ours.examples.differing(theirs.examples, self._mine, self._other)  # at the same positions
        self._whole_differs: _Mask | None = None  # in any order. It has the two more columns of `DataSample.whole`
        if ours.whole and theirs.whole:
            self._whole_differs = ours.whole.differing(theirs.whole, ours.whole.numbers, theirs.whole.numbers)
        self._random_is_known = ours.random is not None and theirs.random is not None
        self._random = np.array(ours.random or [False] * len(ours.fields)) | np.array(theirs.random or False)
        labels_vary = len(np.unique(self._mine[:, self._labels], axis=0)) > 1
        if not self._random_is_known and labels_vary and not self._differs[self._labels].any():
            self._random |= self._inputs  # the labels agree one for one, so the inputs are most likely augmented

    def compare(self) -> _Comparison:
        """What the fields that are not random show: by position, and as a whole if both workers have read it all."""
        random, inputs, labels, whole = self._random, self._inputs, self._labels, self._whole_differs
        if random.all():
            return _Comparison(self._named(self._differs), reordered=whole is not None and not whole.any(), random=True)
        differs, inputs_are_fixed = self._differs & ~random, not random[inputs].any()
        same_inputs = inputs_are_fixed and len(self._mine) > 0 and not differs[inputs].any()
        other_labels = bool(differs[labels].any())
        may_be_same_inputs = same_inputs or random[inputs].all() or not self._random_is_known
        fixed_labels = labels & ~random
        renumbered = bool(may_be_same_inputs) and _renumbered(self._mine[:, fixed_labels], self._other[:, fixed_labels])
        if whole is None:
            relabelled = other_labels and ((same_inputs and self._random_is_known) or renumbered)
            return _Comparison(self._named(differs), relabelled)
        fields_differ = whole[:-2] & ~random
        inputs_differ = bool(whole[-2]) and inputs_are_fixed
        pairs_differ = bool(whole[-1]) and not random[inputs | labels].any()  # of inputs and their labels
        if not (fields_differ.any() or inputs_differ or pairs_differ):
            # Only one field may have been read from some examples, so the positions still count.
            return _Comparison(self._named(differs), same_inputs and other_labels, reordered=True)
        same_inputs = inputs_are_fixed and not (fields_differ[inputs].any() or inputs_differ)
        other_labels = bool(fields_differ[labels].any()) or pairs_differ
        relabelled = other_labels and ((same_inputs and self._random_is_known) or renumbered)
        fields = self._named(fields_differ) or self._named(differs) or self._named(~random)
        return _Comparison(fields, relabelled, certain=True)

    def _named(self, chosen: _Mask) -> tuple[Field, ...]:
        return tuple(field for field, is_chosen in zip(self._fields, chosen, strict=True) if is_chosen)


def _renumbered(ours: Numbers, theirs: Numbers) -> bool:
    """Whether each label here is always one and the same label there, and some is another."""
    if not ours.size or np.array_equal(ours, theirs):
        return False
    counts = {len(np.unique(labels, axis=0)) for labels in (ours, theirs, np.hstack([ours, theirs]))}
    runs = (ours[1:] != ours[:-1]).any(axis=1).sum()
    return len(counts) == 1 and bool(1 < counts.pop() <= runs / _FEWEST_REPEATS)


def _named(fields: tuple[Field, ...]) -> str:
    return listed(f"{field.role}{field.path}" for field in fields)
