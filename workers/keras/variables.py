"""Which rule each weight of a Keras model follows on the servers."""

from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

import keras
import numpy as np

from heteps.errors import Unsupported
from heteps.layout import Variable
from heteps.optimizers import OPTIMIZERS
from heteps.optimizers.plain import AddDelta, Frozen
from heteps.optimizers.rule import Optimizer, Rule
from heteps.workers.keras import private, support


def rule_of(optimizer: Any) -> Optimizer:
    """The servers' rule for a stock optimizer. A subclass may update otherwise, so it is not its parent."""
    support.check_optimizer(optimizer)
    kind = type(optimizer)
    rule = OPTIMIZERS.get(kind.__name__.lower())
    if rule is None or kind is not getattr(keras.optimizers, kind.__name__, None):
        stock = ", ".join(rule.__name__ for rule in OPTIMIZERS.values())
        raise Unsupported(f"the optimizer {kind.__name__}", f"Compile with one of Keras's own {stock}.")
    return rule(**{field.name: getattr(optimizer, field.name) or 0 for field in fields(rule)})


def describe(model: Any, optimizer: Any, trained: Collection[int], written: Collection[int] = ()) -> list[Variable]:
    """`trained` are the positions in `model.weights` that get gradients; `written`, those that a step assigns."""
    rule = rule_of(optimizer)
    # The state of a trainable layer counts as written even if it is not, so `heteps plan` needs no step to look at.
    state = {id(v) for layer in private.layers(model) if layer.trainable for v in private.own_state(layer)}
    variables = []
    for index, weight in enumerate(model.weights):
        follows: Rule
        if index in trained and index in written:
            raise Unsupported(f"a step that assigns to the trainable weight {weight.path}", "Remove the assignment.")
        if (index in trained or index in written) and weight.dtype != "float32":
            raise Unsupported(f"training the {weight.dtype} weight {weight.path}", "Make it float32.")
        if index in trained:
            excluded = rule.weight_decay and not private.decays(optimizer, weight)
            follows = replace(rule, weight_decay=0.0) if excluded else rule
        elif index in written or (id(weight) in state and weight.dtype == "float32"):
            follows = AddDelta()
        else:
            follows = Frozen()
        itemsize = np.dtype(weight.dtype).itemsize
        variables.append(Variable(weight.path, tuple(weight.shape), weight.dtype, itemsize, follows))
    return variables
