"""Update rules and their kernels, and the staleness and batch policy. No I/O."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from heteps.errors import HetepsError, suggestion
from heteps.optimizers.adam import Adam, AdamW
from heteps.optimizers.plain import AddDelta, Frozen
from heteps.optimizers.rule import Optimizer, Rule
from heteps.optimizers.sgd import SGD

OPTIMIZERS: dict[str, type[Optimizer]] = {rule.name: rule for rule in (SGD, Adam, AdamW)}
_RULES: dict[str, type[Rule]] = {**OPTIMIZERS, AddDelta.name: AddDelta, Frozen.name: Frozen}


def named(name: str, settings: Mapping[str, Any]) -> Optimizer:
    """The optimizer that a user asks for. Names and defaults are those of Keras."""
    rule = OPTIMIZERS.get(str(name).lower())
    if rule is None:
        raise HetepsError(f"There is no optimizer '{name}'. {suggestion(str(name), OPTIMIZERS)}")
    known = [field.name for field in fields(rule)]
    for key in settings:
        if key not in known:
            raise HetepsError(f"{rule.name} has no setting '{key}'. {suggestion(key, known)}")
    return rule(**settings)


def from_wire(wire: Mapping[str, Any]) -> Rule:
    return _RULES[wire["name"]](**wire["settings"])
