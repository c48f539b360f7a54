"""A benchmark's table, and whether its targets are met."""

from collections.abc import Mapping
from typing import NamedTuple


class Target(NamedTuple):
    """One target, with what was measured for it."""

    aim: str
    measured: str
    met: bool

    @classmethod
    def at_least(cls, what: str, found: Mapping[str, float], least: float) -> "Target":
        """The target that every one of these figures, each with its case's title, is at least so much."""
        worst = min(found, key=found.__getitem__)
        return cls(f"{what}: at least {least:g}", f"{found[worst]:.2f} at worst ({worst})", found[worst] >= least)


class Report(NamedTuple):
    """A table, whose first row is its heading, and its targets."""

    title: str
    rows: list[list[str]]
    targets: list[Target]

    def __str__(self) -> str:
        checked = [[aim, measured, "met" if met else "**missed**"] for aim, measured, met in self.targets]
        tables = [self.rows, [["Target", "Measured", ""], *checked]] if checked else [self.rows]
        return "\n\n".join([self.title, *map(_markdown, tables)]) + "\n"


def _markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
