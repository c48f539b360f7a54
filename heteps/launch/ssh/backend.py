"""The backend that runs members on hosts that `ssh` reaches."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec

from heteps.config import chief_line, installed, machine, settings
from heteps.config.address import Address, is_loopback
from heteps.config.job import JobConfig, crowding
from heteps.config.units import show_bytes
from heteps.errors import HetepsError
from heteps.launch import environment
from heteps.launch.backend import Admin, LaunchBackend, ProcessSpec, Write
from heteps.launch.remote import Cancelled, MachineLost, Poll, ProcessUpdate, RemoteProcess
from heteps.launch.ssh import facts, layout, preflight, results, routes
from heteps.launch.ssh.admin import AgentAdmin
from heteps.launch.ssh.checkpoints import CheckpointMirror
from heteps.launch.ssh.connection import Connection
from heteps.launch.ssh.hosts import Host, at_once
from heteps.launch.ssh.preflight import SshOptions
from heteps.launch.ssh.project import Project
from heteps.launch.ssh.workspace import CHECKPOINTS
from heteps.transport.threads import spawn

_SILENCES = 2.5  # of the job's, after which a host and the launcher give each other up
_POLL_SECONDS = 0.2
_MIRROR_SECONDS = 1.0


class SshBackend(LaunchBackend):
    """A backend that gives each host a copy of the script's folder, and brings the results back."""

    def __init__(self, config: JobConfig, options: SshOptions, project: Project) -> None:
        if not shutil.which("ssh"):
            raise HetepsError("Other hosts are reached with `ssh`, which is not on the PATH. Install openssh-client.")
        options.layout.places(config.cluster)
        self.config, self._options, self._project = config, options, project
        silence = _SILENCES * config.deadlines.silence
        self._hosts = [Host(*each, options.python, silence) for each in layout.labels(options.layout.hosts).items()]
        self._mirror: CheckpointMirror | None = None
        self._chiefs: list[Host] = []  # the hosts of the workers that have been the chief, in turn
        self._moving = threading.Lock()

    @contextmanager
    def reserved(self, warn: Write, interrupted: Callable[[], int]) -> Iterator[None]:
        self._warn = warn
        with ExitStack() as stack:
            stack.callback(at_once, self._hosts, Host.close)
            if self.config.folder:
                self._mirror = stack.enter_context(closing(CheckpointMirror(Path(self.config.folder), self._hosts)))
            with suppress(Cancelled):
                self._prepare(interrupted)
                stack.enter_context(self._running(interrupted))
            yield

    def start(self, spec: ProcessSpec, on_output: Write, on_error: Write) -> RemoteProcess:
        def note_chief(line: str) -> None:
            if chief_line.split(line)[1]:
                self._chiefs.append(self._placement.hosts[spec.name])
            on_output(line)

        return RemoteProcess(spec.name, partial(self._begin, spec), note_chief, on_error)

    def admin(self, address: Address) -> Admin:
        return AgentAdmin(self._hosts, address, self.config.deadlines.timeout)

    def _prepare(self, interrupted: Callable[[], int]) -> None:
        digest, project = facts.source_digest(), self._project
        self._placement = placement = preflight.check(self._hosts, self._options, project, digest, interrupted)
        self.config = self.config._replace(cluster=placement.cluster)
        servers = {name: placement.hosts[name].name for name in placement.cluster.server_members}
        remarks = [preflight.summary(host, placement) for host in self._hosts] + placement.remarks
        remarks += environment.not_applied(placement.cluster, ("node_selector", "affinity"), "over ssh, use hosts")
        for remark in filter(None, [*remarks, crowding(servers) if self.config.copies > 1 else None]):
            self._warn(remark)
        self._warn(
            f"sending {len(project.files):,} file(s) of {project.folder}, {show_bytes(project.size)}, to each host."
        )
        variables = {"KERAS_BACKEND": installed.configured(), **environment.passed_on()}
        failed = at_once(self._hosts, lambda host: host.fill(host.connection, project, variables), interrupted)[1]
        if failed:
            raise HetepsError(
                "\n".join(f"The folder has not reached {host.name}: {why}" for host, why in failed.items())
            )
        for host in self._hosts:
            spawn(host.keep_connected, digest, partial(host.fill, project=project, variables=variables), self._warn)

    @contextmanager
    def _running(self, interrupted: Callable[[], int]) -> Iterator[None]:
        """Copy checkpoints while the job runs, and fetch the rest when it has ended, however that was."""
        ended = threading.Event()
        mirroring = spawn(self._keep_mirrored, ended)
        try:
            yield
        finally:
            ended.set()
            for host in self._hosts:
                host.stop_connecting()
            before = min(interrupted(), 1)  # one signal has stopped the job, and the next stops this
            try:
                self._finish(mirroring, lambda: interrupted() > before)
            except Cancelled:
                places = ", ".join(f"{host.name}:{host.folder}" for host in self._hosts)
                self._warn(f"stopped before everything had come back. What the job has written stays in {places}.")

    def _keep_mirrored(self, ended: threading.Event) -> None:
        failures = 0
        while self._mirror and not ended.wait(_MIRROR_SECONDS):
            try:
                self._mirror.fetch(ended.is_set)
                failures = 0
            except Cancelled:
                return
            except HetepsError as error:
                if (failures := failures + 1) == 2:  # the first may only have been pruned while it was copied
                    self._warn(f"checkpoints are not coming back. {error}")

    def _finish(self, mirroring: threading.Thread, interrupted: Callable[[], bool]) -> None:
        """Fetch the last checkpoint and the chief's files, and remove the hosts' folders that have nothing else."""
        while mirroring.is_alive():
            mirroring.join(_POLL_SECONDS)
        if interrupted():
            raise Cancelled
        failure = None
        try:
            if self._mirror:
                self._mirror.fetch(interrupted)
        except HetepsError as error:
            places = ", ".join(f"{host.name}:{host.folder}/{CHECKPOINTS}" for host in self._hosts if host.is_up)
            failure = HetepsError(f"The last checkpoint has not come back. {error} It is in one of {places}.")
        chiefs = self._chiefs or [self._placement.hosts[next(iter(self.config.cluster.worker_members))]]
        for host in results.bring_back(self._hosts, chiefs, self._project, self._warn, interrupted):
            with suppress(MachineLost):
                if not failure:
                    host.connection.call("remove")
        if failure:
            raise failure

    def _begin(self, spec: ProcessSpec, remote: RemoteProcess) -> Poll:
        name, placement = spec.name, self._placement
        host = self._host_for(spec, remote)
        variables = {machine.NODE: host.label, **spec.variables, **placement.devices[name]}
        listen = Address("0.0.0.0", 0)
        if spec.serves:
            address = placement.addresses[name]
            listen = address if is_loopback(address.host) else listen._replace(port=address.port)
            spec = spec._replace(command=[*spec.command, f"--advertise={address}"])
        else:
            variables[settings.REPORT_CHIEF] = "1"
        connection = host.connection
        if spec.cluster and self._mirror:
            self._mirror.send(host, remote.is_to_be_killed)
        defaults = environment.defaults(placement.cluster, name, placement.threads[name])
        pid = connection.call("start", spec._replace(variables=variables), defaults, listen, self._project.working)
        return partial(_poll, connection, pid)

    def _host_for(self, spec: ProcessSpec, remote: RemoteProcess) -> Host:
        """Wait for a member's host. A server that the job cannot do without moves to another, unless it has a GPU."""
        name, tried = spec.name, set[Connection]()
        moves = (
            spec.serves
            and (spec.cluster or self.config.copies == 1)
            and not self.config.cluster.server_members[name].gpu
        )
        while not (host := self._placement.hosts[name]).is_up:
            if moves and self._move(name, tried):
                continue
            if not remote.pending:
                remote.pending = True
                self._warn(f"{name} waits for the host {host.name} to come back.")
            if remote.cancelled():
                raise Cancelled
            time.sleep(_POLL_SECONDS)
        remote.pending = False
        return host

    def _move(self, name: str, tried: set[Connection]) -> bool:
        """Give a server a place on the host that has the fewest. It needs one more port there."""
        placement, options = self._placement, self._options
        with self._moving:
            up = [host for host in self._hosts if host.is_up]
            for host in sorted((h for h in up if h.connection not in tried), key=lambda h: len(placement.servers(h))):
                tried.add(host.connection)
                ports = [placement.addresses[server].port for server in placement.servers(host)]
                try:
                    rounds = options.advertised.candidates(host.name, host.facts.addresses)
                    (address,) = routes.find(
                        host.connection, [h.connection for h in up], rounds, options.port, 1, ports
                    )
                except MachineLost:
                    tried.discard(host.connection)  # it may have been another host that was lost
                    continue
                except HetepsError as error:
                    self._warn(f"{name} cannot move, since {host.name} {error}")
                    continue
                finally:
                    futures.wait([host.connection.submit("close_ports")])
                placement.hosts[name], placement.addresses[name] = host, address
                self._warn(f"{name} moves to {host.name}, at {address}.")
                return True
        return False


def _poll(connection: Connection, pid: int, signals: Sequence[int]) -> ProcessUpdate:
    return msgspec.convert(connection.call("poll", pid, signals), ProcessUpdate)
