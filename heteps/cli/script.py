"""The entry point of a launched worker: `python -m heteps.cli.script SCRIPT ARG...`.

It runs the script as `python SCRIPT ARG...` would, but with the job's seed in every library that the script imports.
"""

import runpy
import sys
import zipfile
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from heteps.config import settings
from heteps.workers import randomness


class _SeedOnImport(MetaPathFinder):
    """An import hook that seeds each library as it is imported. A script may set variables before it imports one."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in randomness.LIBRARIES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve many modules
                    randomness.start(name, self._seed)

            loader.exec_module = execute_and_seed
        return spec


def run(command: list[str]) -> None:
    """Unlike runpy, this leaves the script as `__main__` for its threads and exit handlers."""
    if (seed := settings.seed()) is not None:
        sys.meta_path.insert(0, _SeedOnImport(seed))
        for name in randomness.LIBRARIES.keys() & sys.modules.keys():
            randomness.start(name, seed)
    path = Path(command[0]).absolute()
    sys.argv = command
    if path.suffix == ".pyc" or zipfile.is_zipfile(path):
        runpy.run_path(command[0], run_name="__main__")
        return
    sys.path.insert(0, str(path.resolve().parent))
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))


def of_script(frames: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames that have started the script."""
    own = (__file__, str(Path(__file__).with_name("member.py")), "<frozen runpy>", runpy.__file__)
    while frames and frames.tb_frame.f_code.co_filename in own:
        frames = frames.tb_next
    return frames


def main() -> None:
    before = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        before(kind, error.with_traceback(of_script(frames)), error.__traceback__)

    sys.excepthook = show
    run(sys.argv[1:])


if __name__ == "__main__":
    main()
