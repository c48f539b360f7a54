"""Every public name, argument, flag, variable, key and metric of the release is still there."""

import pytest

import heteps
from tests.compatibility import RELEASED
from tests.compatibility.surface import PARTS, breaks, json_facts, signature_facts

# Auto mode keeps a script in async mode wherever it could tell the difference.
CHANGED = {"Strategy has the default mode='async'": "Strategy has the default mode='auto'"}


def released(part):
    return {CHANGED.get(fact, fact) for fact in (RELEASED / "surface" / f"{part}.txt").read_text().splitlines()}


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize(
    "part", [pytest.param(part, marks=[pytest.mark.long] * (part == "table_job")) for part in PARTS]
)
def test_nothing_of_the_release_is_gone(part, commands):
    assert breaks(released(part), set(PARTS[part](commands))) == []


def test_a_changed_method_is_found(monkeypatch):
    monkeypatch.setattr(heteps.Client, "batches", lambda self, count, *, shuffle=False: None, raising=False)
    assert breaks(released("python_names"), set(PARTS["python_names"](None))) == [
        "gone: Client.batches has the default shuffle=True",
        "gone: Client.batches takes examples at position 0",
        "gone: Client.batches takes examples by keyword",
        "new: Client.batches needs count",
    ]


@pytest.mark.parametrize(
    ("later", "broken"),
    [
        (lambda a, b=1, c=2, *, d=3: None, False),
        (lambda a=0, b=1: None, False),
        (lambda a: None, True),
        (lambda a, c=2, b=1: None, True),
        (lambda a, *, b=1: None, True),
        (lambda a, /, b=1: None, True),
        (lambda a, b=2: None, True),
        (lambda a, b=1, *, c: None, True),
    ],
)
def test_a_signature_may_only_grow(later, broken):
    assert bool(breaks(set(signature_facts("f", lambda a, b=1: None)), set(signature_facts("f", later)))) == broken


@pytest.mark.parametrize(
    ("later", "broken"),
    [
        ({"servers": [{"bytes": 2, "error": "text", "more": 1}]}, False),
        ({"servers": [{"bytes": 2}]}, True),
        ({"servers": [{"bytes": 2.0, "error": None}]}, True),
        ({"servers": [{"bytes": "2", "error": None}]}, True),
        ({"servers": {"bytes": 2, "error": None}}, True),
    ],
)
def test_json_may_only_grow(later, broken):
    earlier = {"servers": [{"bytes": 1, "error": None}]}
    assert bool(breaks(set(json_facts("status", earlier)), set(json_facts("status", later)))) == broken
