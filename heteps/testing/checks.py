"""Checks of what a user gives the simulator."""

import math
from collections.abc import Collection
from numbers import Real

from heteps.cluster import Cluster
from heteps.errors import HetepsError, suggestion


def number(what: str, value: object, *, positive: bool = False, most: float = math.inf) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        amount = float(value)
        if math.isfinite(amount) and 0 <= amount <= most and (amount or not positive):
            return amount
    bounds = ("above 0" if positive else "from 0 up") + ("" if most == math.inf else f", at most {most:g}")
    raise HetepsError(f"{what} must be a number {bounds}, not {value!r}.")


def group_of(member: str) -> str:
    return member.rpartition("-")[0]


def members_named(what: str, name: object, cluster: Cluster, members: Collection[str]) -> list[str]:
    """Those of `members` that a name stands for: one of them, or a group."""
    if name in members:
        return [str(name)]
    if found := [member for member in members if group_of(member) == name]:
        return found
    groups = [group for group in (*cluster.servers, *cluster.workers) if group in set(map(group_of, members))]
    hint = suggestion(str(name), [*groups, *(members if len(members) <= 12 else ())])
    raise HetepsError(f"{what} names {name!r}, which is no member or group that it applies to. {hint}")
