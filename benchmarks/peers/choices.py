"""The settings that the search has chosen for each peer, which are kept beside this file."""

from pathlib import Path

import msgspec
from msgspec import Struct

from benchmarks.peers.training import AnyEngine

PATH = Path(__file__).with_suffix(".json")


class Choice(Struct):
    """A peer's best settings on one workload and fleet, and what they were chosen from."""

    engine: AnyEngine
    epochs: float  # that it needs for the target, as the search estimates them
    settings_tried: int
    values_tried: dict[str, list[float]]  # the fastest worker's, where each has its own


def load() -> dict[str, Choice]:
    """The choices, by `FLEET-WORKLOAD/PEER`."""
    return msgspec.json.decode(PATH.read_bytes(), type=dict[str, Choice]) if PATH.exists() else {}


def save(key: str, choice: Choice) -> None:
    choices = sorted((load() | {key: choice}).items())
    lines = [
        f'  "{name}": {msgspec.json.format(msgspec.json.encode(each), indent=0).decode()}' for name, each in choices
    ]
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
