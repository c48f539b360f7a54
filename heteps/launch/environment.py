"""What each member of a local cluster is started with."""

import os

from heteps import machine, settings
from heteps.cluster import Cluster, Group
from heteps.errors import HetepsError

_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")


def check_local(cluster: Cluster) -> None:
    for name, group in cluster.workers.items():
        for key in ("gpu", "accelerators"):
            if group.replicas and getattr(group, key):
                raise HetepsError(
                    f"workers.{name}.{key}: heteps run does not hand out devices. Remove the key, and choose "
                    'the device with `env`, as in env: {CUDA_VISIBLE_DEVICES: "0"}.'
                )


def remarks(cluster: Cluster) -> list[str]:
    groups: dict[str, Group] = {**cluster.servers, **cluster.workers}
    placed = [name for name, group in groups.items() if group.node_selector or group.affinity]
    if not placed:
        return []
    return [f"node_selector and affinity of {', '.join(placed)} do not apply: every member runs on this machine."]


def threads(cluster: Cluster, cores: float) -> dict[str, int]:
    """This machine's cores, shared in proportion to `cpu`. A member without one counts as the mean."""
    members: dict[str, Group] = {**cluster.server_members, **cluster.worker_members}
    declared = [group.cpu for group in members.values() if group.cpu] or [1.0]
    claims = {name: group.cpu or sum(declared) / len(declared) for name, group in members.items()}
    each = cores / sum(claims.values())
    return {name: max(1, int(claim * each + 1e-9)) for name, claim in claims.items()}


def environments(cluster: Cluster, timeout: float) -> dict[str, dict[str, str]]:
    """By member. What the user has set, in the shell or under `env`, wins over the defaults."""
    members: dict[str, Group] = {**cluster.server_members, **cluster.worker_members}
    return {
        name: {
            **dict.fromkeys(_THREADS, str(count)),
            "TF_NUM_INTEROP_THREADS": str(min(count, 2)),
            "TF_CPP_MIN_LOG_LEVEL": "1",  # TensorFlow's greeting, once for each worker, would bury the plan
            **os.environ,
            settings.TIMEOUT: str(timeout),
            **members[name].env,
            settings.NAME: name,
            settings.SUPERVISED: "1",
        }
        for name, count in threads(cluster, machine.cores()).items()
    }
