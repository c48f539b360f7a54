"""How a member finds its job, and where a server listens. What the user has set wins over the scheduler."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, NoReturn

from heteps.config import devices, settings
from heteps.config.address import LOOPBACK, Address, is_loopback
from heteps.config.cluster import Cluster, Group, ServerGroup
from heteps.config.job import JobConfig
from heteps.coordinator import record
from heteps.errors import HetepsError, suggestion
from heteps.schedulers.registry import detect, unknown_rank
from heteps.schedulers.rendezvous import FileRendezvous
from heteps.schedulers.task import SchedulerTask
from heteps.servers.checkpoints.folder import FolderView
from heteps.transport.admin_client import AdminClient
from heteps.transport.auth import tokens
from heteps.workers.evaluator import give_up

_log = logging.getLogger("heteps")


class ServerBinding(NamedTuple):
    """Where a server listens and whom it joins.

    With nobody to join it is the first server, and publishes its address at the rendezvous, if there is one.
    Its `rivals` may restart at the same moment and take the checkpoint folder first. It then joins them.
    """

    listen: Address
    join: list[Address]
    rendezvous: FileRendezvous | None = None
    rivals: Sequence[Address] = ()


def _given_addresses() -> list[Address]:
    text = settings.text(settings.ADDRESS)
    return Address.parse_list(text) if text else []


def group_of(cluster: Cluster, name: str) -> Group:
    group, _, index = name.rpartition("-")
    if group not in cluster.groups or not index.isdecimal():
        members = [*cluster.server_members, *cluster.worker_members]
        raise HetepsError(f"The cluster has no member '{name}'. {suggestion(name, members[:20])}")
    return cluster.groups[group]


def server_name(task: SchedulerTask, cluster: Cluster) -> str:
    if not isinstance(group_of(cluster, name := task.member(cluster)), ServerGroup):
        raise HetepsError(
            f"{task.scheduler} has made this task the worker {name}, but it runs `heteps server`. Tell every server "
            f"how many there are, with --cluster or --servers; or set {settings.ENGINE}=none to start one by hand."
        )
    return name


def job_addresses(task: SchedulerTask | None, cluster: Cluster | None, who: str, timeout: float) -> list[Address]:
    """The addresses at which a member, other than the first server, finds its job."""
    if addresses := _given_addresses() or (task.servers(cluster) if task else []):
        return addresses
    if task and task.rendezvous:
        return [task.rendezvous.wait(who, timeout)]
    problem = f"{task.scheduler} does not tell {who}" if task else f"{who} does not know"
    raise HetepsError(
        f"{problem} where the job's first server is. Set {settings.ADDRESS} to its HOST:PORT, for every task."
    )


def binding_of(task: SchedulerTask | None, config: JobConfig, name: str) -> ServerBinding:
    members, timeout = list(config.cluster.server_members), config.deadlines.timeout
    first = name == members[0]
    if first and task and task.rendezvous and not _given_addresses():
        return ServerBinding(task.rendezvous.prepare(), [], task.rendezvous)
    addresses = job_addresses(task, config.cluster, name, timeout)
    listed = addresses[members.index(name)] if name in members and len(addresses) == len(members) else None
    own = addresses[0] if first else (task and task.own()) or listed
    others = [address for address in addresses if address != own]
    same_port = task and task.has_own_ip and not is_loopback(addresses[0].host)
    listen = _listening(own or Address(addresses[0].host, addresses[0].port if same_port else 0))
    # A server that had taken over may resume the job only if the members know its address, and only in a pod, where
    # a folder that has a journal is one that all servers share.
    last = _last_coordinator(config) if listed and settings.in_pod() else None
    if first or last == name:  # it joins the job only if that has outlived an earlier start of this server
        with closing(AdminClient(name, others, timeout)) as admin:
            if not admin.job_goes_on(config):
                return ServerBinding(listen, [], rivals=others if last not in (None, members[0]) else ())
    return ServerBinding(listen, others)


def _last_coordinator(config: JobConfig) -> str | None:
    """The server that was coordinating the unfinished job in the checkpoint folder. With copies, they elect one."""
    if config.folder is None or config.copies > 1:
        return None
    return record.coordinator_of(FolderView(Path(config.folder)).read_journal())


def _listening(own: Address) -> Address:
    """The address to bind: a wildcard, since a host's name may not resolve yet, or only to loopback on that host."""
    if is_loopback(own.host):
        return Address(LOOPBACK if own.host == "localhost" else own.host, own.port)
    return Address("::" if ":" in own.host else "0.0.0.0", own.port)


def _ask_cluster(addresses: list[Address], timeout: float) -> Cluster:
    """Fetch the cluster file from the job, for a script that has none."""
    with closing(AdminClient("This worker", addresses, timeout)) as admin:
        return admin.cluster()


class EntryPoint(NamedTuple):
    """A worker's way into its job. With no addresses it runs the server: for the `hosted` cluster, or for itself."""

    addresses: Sequence[Address]
    name: str | None
    hosted: tuple[ServerBinding, Cluster] | None = None
    evaluates: bool = False  # it only reads the weights, as TensorFlow's evaluator task


def entry(address: str | None, name: str | None, timeout: float) -> EntryPoint:
    """The way in for a script that makes a Client. In a server's task it becomes that server, and never returns."""
    name = name or settings.text(settings.NAME)
    given = Address.parse_list(address) if address else _given_addresses()
    task = None if address or (given and name) else detect()
    if task is None and not given and (sign := unknown_rank()):
        _log.warning(
            "heteps: %s suggests a launcher that heteps does not know, so this task trains alone. For one job, start "
            "`heteps server` and give every task %s. If each is to train alone, set %s=none.",
            *(sign, settings.ADDRESS, settings.ENGINE),
        )
    if task is None or task.is_only_task:
        return EntryPoint(given, name)
    if task.shares_devices:
        os.environ.update(devices.MEMORY_GROWTH | dict(os.environ))
    if task.role == "evaluator":
        if not (addresses := given or task.servers(None)):
            give_up(f"{task.scheduler} does not say where the job is. Set {settings.ADDRESS} to a server's HOST:PORT.")
        return EntryPoint(addresses, None, evaluates=True)
    if task.role == "server":
        _check_token(task, task.own())
        become([sys.executable, "-P", "-m", "heteps", "server", f"--timeout={timeout}"], os.environ)
    if not task.certain:
        return EntryPoint(given, name or _likely_name(task, given, timeout))
    if given and not task.has_servers:
        return EntryPoint(given, name)
    if task.hosts_server:
        return _hosting(task, name)
    addresses = job_addresses(task, None, name or "This worker", timeout)
    return EntryPoint(addresses, name or _worker(task, _ask_cluster(addresses, timeout)))


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process, so that the scheduler goes on watching and signalling the same pid."""
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(command[0], list(command), dict(environment))


def _worker(task: SchedulerTask, cluster: Cluster) -> str:
    if (name := task.member(cluster)) in cluster.server_members:
        raise HetepsError(
            f"{task.scheduler} has made this task the server {name}, but it runs a script. Start `heteps server` in "
            "the servers' tasks, which come first, or `heteps node` in all."
        )
    return name


def _hosting(task: SchedulerTask, name: str | None) -> EntryPoint:
    cluster = task.hosted_cluster()
    if task.rendezvous:
        binding = ServerBinding(task.rendezvous.prepare(), [], task.rendezvous)
    else:
        (own,) = job_addresses(task, None, "This worker", 0)
        _check_token(task, own)
        binding = ServerBinding(_listening(own), [])
    return EntryPoint([], name or task.member(cluster), (binding, cluster))


def _likely_name(task: SchedulerTask, addresses: list[Address], timeout: float) -> str | None:
    """The member's name, where the scheduler's variables may have come from elsewhere. So a mismatch is no error."""
    if not addresses:
        _log.warning(
            "heteps: this seems to be a task of %s, but it trains alone. To join the others, start it with "
            "`heteps node --cluster FILE`, or set %s.",
            *(task.scheduler, settings.ADDRESS),
        )
        return None
    cluster = _ask_cluster(addresses, timeout)
    try:
        return _worker(task, cluster)
    except HetepsError:
        return None


def _check_token(task: SchedulerTask, own: Address | None) -> None:
    if not tokens.given() and not (own and is_loopback(own.host)):
        raise HetepsError(
            f"Under {task.scheduler} this task serves the model, and anyone who can reach it could read and change "
            f"that. Give every task the same secret in {settings.TOKEN} or {settings.TOKEN_FILE}."
        )
