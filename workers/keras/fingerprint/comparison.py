"""The fingerprint of a worker, and what it means if that differs from the chief's."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from heteps.errors import listed
from heteps.workers.keras.fingerprint.samples import DataSample, Field, Numbers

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
        return _Comparison(
            tuple(field for field in (*ours.fields, *theirs.fields) if field not in _common(ours, theirs))
        )
    _, here, there = np.intersect1d(ours.positions, theirs.positions, return_indices=True)
    mine, other = ours.examples.numbers[here], theirs.examples.numbers[there]
    differs = ours.examples.differing(theirs.examples, mine, other)
    inputs, labels = (np.array([field.role == role for field in ours.fields]) for role in ("inputs", "labels"))
    known = ours.random is not None and theirs.random is not None
    random = np.array(ours.random or [False] * len(inputs)) | np.array(theirs.random or False)
    if not known and not differs[labels].any() and len(np.unique(mine[:, labels], axis=0)) > 1:
        random |= inputs  # the labels agree one for one, so the inputs are most likely augmented

    def named(chosen: NDArray[np.bool_]) -> tuple[Field, ...]:
        return tuple(field for field, is_chosen in zip(ours.fields, chosen, strict=True) if is_chosen)

    fixed = np.concatenate([~random, [not random[inputs].any(), not random[inputs | labels].any()]])
    whole = _whole_differs(ours, theirs)
    if random.all():
        return _Comparison(named(differs), reordered=whole is not None and not whole.any(), random=True)
    differs, fixed_labels = differs & ~random, labels & ~random
    same_inputs = bool(fixed[-2]) and len(mine) > 0 and not differs[inputs].any()
    renumbered = (same_inputs or random[inputs].all() or not known) and _renumbered(
        mine[:, fixed_labels], other[:, fixed_labels]
    )
    if whole is None:
        return _Comparison(named(differs), bool(differs[labels].any() and ((same_inputs and known) or renumbered)))
    whole &= fixed
    if not whole.any():  # only one field may have been read from some examples, so the positions still count
        return _Comparison(named(differs), same_inputs and bool(differs[labels].any()), reordered=True)
    same_inputs = bool(fixed[-2]) and not (whole[:-2][inputs].any() or whole[-2])
    other_labels = whole[:-2][labels].any() or whole[-1]
    relabelled = bool(other_labels and ((same_inputs and known) or renumbered))
    return _Comparison(named(whole[:-2]) or named(differs) or named(~random), relabelled, certain=True)


def _common(ours: DataSample, theirs: DataSample) -> set[Field]:
    return set(ours.fields) & set(theirs.fields)


def _whole_differs(ours: DataSample, theirs: DataSample) -> NDArray[np.bool_] | None:
    if not (ours.whole and theirs.whole):
        return None
    return ours.whole.differing(theirs.whole, ours.whole.numbers, theirs.whole.numbers)


def _renumbered(ours: Numbers, theirs: Numbers) -> bool:
    """Whether each label here is always one and the same label there, and some is another."""
    if not ours.size or np.array_equal(ours, theirs):
        return False
    counts = {len(np.unique(labels, axis=0)) for labels in (ours, theirs, np.hstack([ours, theirs]))}
    runs = (ours[1:] != ours[:-1]).any(axis=1).sum()
    return len(counts) == 1 and bool(1 < counts.pop() <= runs / _FEWEST_REPEATS)


def _named(fields: tuple[Field, ...]) -> str:
    return listed(f"{field.role}{field.path}" for field in fields)
