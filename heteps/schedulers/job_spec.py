"""The input of `heteps render`: a job's groups in their order, and the command that each member runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from heteps.config import devices, settings, units
from heteps.config.cluster import Cluster, Group, ServerGroup
from heteps.errors import HetepsError

MIB = 1 << 20
PROCESS_BYTES = 256 * MIB  # what a server needs beside its shards and buffers,
_PROCESS_WORKERS, _WORKER_BYTES = 32, 2 * MIB  # with so many workers, and for each further one
PLACING = ("node_selector", "affinity", "beside")  # the keys that only Kubernetes's scheduler reads

_THREADS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_SECRET = "a job has one token, which must not be written into a file that others can read"
_RESERVED = {
    **dict.fromkeys(settings.TOKENS, _SECRET),
    **dict.fromkeys((settings.NAME, settings.ADDRESS), "each member gets that from the engine"),
}


class Rendered(NamedTuple):
    """A job in a scheduler's format."""

    text: str
    remarks: list[str]  # on settings that the target cannot honour


class GroupSpec(NamedTuple):
    """A group of the cluster file that has members, with its name."""

    name: str
    settings: Group

    @property
    def serves(self) -> bool:
        return isinstance(self.settings, ServerGroup)

    @property
    def devices(self) -> dict[devices.Kind, int]:
        return devices.asked(self.name, self.settings)

    @property
    def variables(self) -> dict[str, str]:
        """A member's environment. Libraries would size their thread pools by the whole machine, and not by `cpu`."""
        cpu = None if self.serves else self.settings.cpu
        threads = dict.fromkeys(_THREADS, str(math.ceil(cpu))) if cpu else {}
        # A scheduler narrows what a task sees if it asks for devices, but may show all of them to one that does not.
        hidden = {} if self.devices else {kind.variable: "" for kind in devices.KINDS.values()}
        return {"PYTHONUNBUFFERED": "1", **threads, **hidden, **self.settings.env}

    @property
    def where(self) -> str:
        """The group's key in the cluster file."""
        return f"{'servers' if self.serves else 'workers'}.{self.name}"


@dataclass(frozen=True)
class JobSpec:
    """A job as a scheduler is to start it. Every member runs `heteps node`."""

    cluster: Cluster
    script: Sequence[str]  # with its arguments
    flags: Mapping[str, str] = field(default_factory=dict)  # of `heteps node`
    image: str | None = None
    claim: str | None = None  # the PersistentVolumeClaim for checkpoints
    tls_secret: str | None = None

    def __post_init__(self) -> None:
        for group in self.groups:
            for variable in group.settings.env.keys() & _RESERVED.keys():
                raise HetepsError(f"{group.where}.env sets {variable}, but {_RESERVED[variable]}. Remove it.")
            if group.serves and group.settings.memory and group.settings.memory <= PROCESS_BYTES:
                raise HetepsError(
                    f"{group.where}.memory: an engine holds the whole process to "
                    f"{units.show_bytes(group.settings.memory)}, and a server needs {units.show_bytes(PROCESS_BYTES)} "
                    "beside its shards. Give it more."
                )

    @property
    def groups(self) -> list[GroupSpec]:
        """The groups in the file's order, with servers first. A member finds its group again by that order."""
        return [GroupSpec(name, group) for name, group in self.cluster.groups.items() if group.replicas]

    @property
    def servers(self) -> list[GroupSpec]:
        return [group for group in self.groups if group.serves]

    @property
    def workers(self) -> list[GroupSpec]:
        return [group for group in self.groups if not group.serves]

    @property
    def outlives_a_server(self) -> bool:
        return "checkpoint-dir" in self.flags or self.has_copies

    @property
    def has_copies(self) -> bool:
        return self.flags.get("copies", "1") != "1"

    def arguments(self, **more: str) -> list[str]:
        """What follows `heteps node --cluster FILE`."""
        flags = [f"--{flag}={value}" for flag, value in {**self.flags, **more}.items()]
        return [*flags, *(["--"] if self.script[0].startswith("-") else []), *self.script]

    def cluster_text(self) -> str:
        """The cluster file that members read, without the keys that only the scheduler needs.

        A server's `memory` is what it may fill with shards, and the scheduler kills it at that same figure. So
        the members are told of less.
        """
        roles: dict[str, dict[str, Group]] = {"servers": {}, "workers": {}}
        further = max(len(self.cluster.worker_members) - _PROCESS_WORKERS, 0)
        for group in self.groups:
            kept = {key: value for key, value in group.settings if key not in (*PLACING, "env")}
            if group.serves and group.settings.memory:
                left = group.settings.memory - PROCESS_BYTES
                kept["memory"] = left - min(further * _WORKER_BYTES, left // 2)
            roles["servers" if group.serves else "workers"][group.name] = group.settings.model_construct(**kept)
        return self.cluster.model_copy(update=roles).to_yaml()

    def not_applied(self, keys: Sequence[str], why: str) -> list[str]:
        """One remark that names every place where a group has set one of `keys`, if there is any."""
        found = [f"{group.where}.{key}" for group in self.groups for key in keys if getattr(group.settings, key, None)]
        return [f"{', '.join(found)} {'does' if len(found) == 1 else 'do'} not apply: {why}"] if found else []
