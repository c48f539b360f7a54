"""The rules that a model's variables follow on the servers in local mode."""

from collections.abc import Sequence

from msgspec import structs

from heteps.optimizers.outer import Outer
from heteps.optimizers.plain import AddDelta
from heteps.optimizers.rule import Optimizer, Rule
from heteps.protocol.layout import Variable
from heteps.protocol.messages.training import Mode


def trained_rule(mode: Mode) -> Rule:
    """The rule of the weights that workers train. With no correction, servers add each change whole and unrounded."""
    return AddDelta() if mode.correction == "none" else Outer()


def for_mode(variables: Sequence[Variable], mode: Mode) -> list[Variable]:
    """The variables as they are declared in a mode. In local mode the servers run none of their optimizers."""
    if mode.name != "local":
        return list(variables)
    spec = trained_rule(mode).spec()
    return [structs.replace(v, rule_spec=spec, optimizer=0) if isinstance(v.rule, Optimizer) else v for v in variables]
