"""Update rules, each in a file of its own, with the staleness correction and the kernels that they share. No I/O."""

from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from heteps.errors import HetepsError, suggestion
from heteps.optimizers.outer import Average, Outer
from heteps.optimizers.plain import AddDelta, Frozen
from heteps.optimizers.rule import Optimizer, Rule, RuleSpec

# A rule needs only its own file here: a subclass of Optimizer, named like the Keras class.
OPTIMIZERS: dict[str, type[Optimizer]] = {
    found.name: found
    for module in iter_modules(__path__)
    for found in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(found, type) and issubclass(found, Optimizer) and hasattr(found, "name")
}
_RULES: dict[str, type[Rule]] = {**OPTIMIZERS, **{rule.name: rule for rule in (AddDelta, Frozen, Outer, Average)}}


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


def from_spec(spec: RuleSpec) -> Rule:
    """The rule that gave `spec`. Raises ValueError for an unknown name or setting, or a bad value."""
    try:
        return _RULES[spec["name"]](**spec["settings"])
    except (KeyError, TypeError, OverflowError, HetepsError) as error:
        raise ValueError(f"{spec} is not an update rule: {error}") from None
