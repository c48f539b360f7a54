"""The files that go along to the hosts: the script's folder, less what .gitignore names."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from heteps.config.program import Program
from heteps.config.units import show_bytes
from heteps.errors import HetepsError

DEFAULT_LIMIT = 256 << 20
MOST_FILES = 50_000
_NEVER = (".git", ".ssh", "__pycache__")  # a script may lie in the home folder, beside the user's keys


class _Rules(NamedTuple):
    """One .gitignore, and the folder that its patterns are relative to."""

    folder: Path
    patterns: GitIgnoreSpec


class Project:
    """The script's folder as it was at the launch.

    Paths are relative to `root`, which holds both that folder and the working directory if one is within the other.
    So a relative path means the same on a host as here. Otherwise workers run in the script's folder.
    """

    def __init__(self, program: Program, limit: int, left_out: Iterable[Path]) -> None:
        self.started = time.time_ns()
        here, script = Path.cwd().resolve(), program.file()
        self.script = script = script and script.resolve()
        self.folder = here if program.is_module or not script else script.parent
        self.root = here if self.folder.is_relative_to(here) else self.folder
        working = here if here.is_relative_to(self.root) else self.root
        self.working = str(working.relative_to(self.root))
        self.program = program if program.is_module else program._replace(target=os.path.relpath(str(script), working))
        self._left_out = {path.resolve() for path in left_out}
        self.folders, self.files = [self.working], dict[str, os.stat_result]()
        self.size = 0
        for path in self._walk(self.folder, _enclosing_rules(self.folder), {self.folder}):
            self._add(path, limit)
        if script and script.is_relative_to(self.folder):  # even if it is ignored
            self._add(script, limit)

    def is_untouched(self, path: str) -> bool:
        """Whether a file here is missing, or as it was at the launch, so that replacing it loses no later work."""
        try:
            now, then = (self.root / path).stat(), self.files.get(path)
        except FileNotFoundError:
            return True
        if then is None:
            return now.st_ctime_ns < self.started
        return (now.st_mtime_ns, now.st_size) == (then.st_mtime_ns, then.st_size)

    def _add(self, path: Path, limit: int) -> None:
        name = str(path.relative_to(self.root))
        if not os.access(path, os.R_OK):
            raise HetepsError(f"{path} cannot be read, and so not sent. Name it in .gitignore.")
        if name not in self.files:
            self.files[name] = path.stat()
            self.size += self.files[name].st_size
        if self.size > limit or len(self.files) > MOST_FILES:
            sizes = Counter[str]()
            for each, state in self.files.items():
                sizes[(self.root / each).relative_to(self.folder).parts[0]] += state.st_size if self.size > limit else 1
            amount = f"{show_bytes(limit)}" if self.size > limit else f"{MOST_FILES:,} files"
            raise HetepsError(
                f"{self.folder} holds over {amount} to send, much of it in {sizes.most_common(1)[0][0]}. Name what the "
                "hosts do not need in .gitignore, or keep data at a path that every host has"
                + (", or raise --upload-limit." if self.size > limit else ".")
            )

    def _walk(self, folder: Path, rules: list[_Rules], above: set[Path]) -> Iterator[Path]:
        """Links are followed, since what they point to may be on no other machine."""
        self.folders.append(str(folder.relative_to(self.root)))
        try:
            rules, paths = rules + _rules(folder), sorted(folder.iterdir())
        except OSError as error:
            raise HetepsError(f"{error.filename} cannot be read, and so not sent. Name it in .gitignore.") from None
        for path in paths:
            if (
                path.name in _NEVER
                or _is_ignored(path, rules)
                or (real := Path(os.path.realpath(path))) in self._left_out
            ):
                continue
            if os.path.isfile(path):
                yield path
            elif os.path.isdir(path) and real not in above and not _is_environment(path):
                yield from self._walk(path, rules, {*above, real})


def _is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def _rules(folder: Path) -> list[_Rules]:
    if not (file := folder / ".gitignore").is_file():
        return []
    try:
        lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
        return [_Rules(folder, GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise HetepsError(f"{file} has a pattern that cannot be read: {error}") from None


def _enclosing_rules(folder: Path) -> list[_Rules]:
    """Those of the folders above, within a Git repository. Rules that ignore this whole folder do not count."""
    found: list[_Rules] = []
    for each in (folder, *folder.parents):
        found = (_rules(each) if each != folder else []) + found
        if (each / ".git").exists():
            return [rules for rules in found if not _is_ignored(folder, [rules])]
    return []


def _is_ignored(path: Path, rules: list[_Rules]) -> bool:
    """The nearest .gitignore that says anything of a path decides."""
    for folder, patterns in reversed(rules):
        verdict = patterns.check_file(str(path.relative_to(folder)) + "/" * os.path.isdir(path)).include
        if verdict is not None:
            return verdict
    return False
