"""Whether a callback's batch hook may read the model's weights, as far as its code shows."""

import dis
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import keras

_NO_WEIGHTS = ("stop_training", "optimizer", "history")  # the attributes of a model that a hook may use
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_LOADS = (*_ATTRIBUTES, "LOAD_GLOBAL", "LOAD_DEREF")
_MOST_FUNCTIONS = 200


def may_read_weights(callback: Any, hook: str) -> bool:
    """Whether the hook, or a function that it names, gets at a model, a layer or a variable.

    It errs towards yes: a mention of `model` is enough, unless only the optimizer or `stop_training` is taken of it.
    """
    found, seen = [getattr(callback, hook)], list[FunctionType]()
    while found:
        value = found.pop()
        held = getattr(value, "__dict__", {}).values() if _is_helper(value) else ()
        if any(map(_has_weights, (value, *held))) or len(seen) > _MOST_FUNCTIONS:
            return True
        owner = value.__self__ if isinstance(value, MethodType) else None
        if isinstance(value, partial):
            found += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, list | tuple | dict):
            found += list(value.values() if isinstance(value, dict) else value)[:1]
        elif isinstance(function := _function(value), FunctionType) and function not in seen:
            seen.append(function)
            found += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            for operation, name in _names_used(function.__code__):
                if name in ("model", "_model"):
                    return True
                found += _named(function, owner, operation, name)
    return False


def _has_weights(value: Any) -> bool:
    """A framework's own variable counts as a tensor."""
    return isinstance(value, keras.Layer | keras.Variable) or (keras.ops.is_tensor(value) and hasattr(value, "assign"))


def _is_helper(value: Any) -> bool:
    """Whether a value is an object of which the hook may use anything. Of a callback it is known what it uses."""
    return not isinstance(value, ModuleType | type | keras.callbacks.Callback | keras.optimizers.Optimizer)


def _function(value: Any) -> Any:
    """The function behind a method or a `tf.function`."""
    if isinstance(value, MethodType):
        return value.__func__
    return value.python_function if hasattr(type(value), "python_function") else value


def _names_used(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each name that the code loads, with the operation, unless all that it takes of that is harmless."""
    for instruction, following in pairwise(
        each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"
    ):
        if isinstance(instruction.argval, CodeType):
            yield from _names_used(instruction.argval)
        elif instruction.opname in _LOADS and following.argval not in _NO_WEIGHTS:
            yield instruction.opname, instruction.argval


def _named(function: FunctionType, owner: Any, operation: str, name: str) -> list[Any]:
    """What a name stands for: an attribute of the callback, a global, or a variable of an enclosing function."""
    if operation in _ATTRIBUTES:
        if owner is None:
            return []
        methods = (vars(kind).get(name) for kind in type(owner).__mro__)
        own = [MethodType(method, owner) for method in methods if isinstance(method, FunctionType)]
        return [*own, getattr(owner, "__dict__", {}).get(name)]
    if operation == "LOAD_GLOBAL":
        return [function.__globals__.get(name)]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    try:
        return [cells[name].cell_contents]
    except (KeyError, ValueError):  # a local variable, or one that has no value yet
        return []
