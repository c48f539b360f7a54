"""A hook that acts on a library once the script has imported it, so that heteps need not import it first."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], object]


def after_import(name: str, action: Action) -> None:
    """Give a module to `action`: now if it is imported, and otherwise as soon as it is."""
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder(MetaPathFinder):
    """A finder that leaves one module to the other finders, and runs an action after its loader."""

    def __init__(self, name: str, action: Action) -> None:
        self._name, self._action = name, action
        self._finding = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve many modules
                    self._action(module)

            loader.exec_module = execute_and_act
        return spec
