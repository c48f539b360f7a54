"""The commands that may run a server in their own process: `heteps server` and `heteps node`."""

import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Exit, Option

from heteps.cli import options
from heteps.cli.options import ServerFlags
from heteps.config import devices, settings, units
from heteps.config.address import LOOPBACK, Address
from heteps.config.cluster import Cluster, ServerGroup
from heteps.config.job import JobConfig
from heteps.errors import HetepsError, JobEnded
from heteps.launch import environment
from heteps.launch.device_assignment import DeviceAssignment
from heteps.launch.display import Display
from heteps.launch.process_table import LISTENING
from heteps.monitoring import report_file
from heteps.monitoring.exporter import Exporter
from heteps.schedulers.discovery import ServerBinding, become, binding_of, group_of, job_addresses, server_name
from heteps.schedulers.registry import detect
from heteps.schedulers.task import FIRST_PORT, SchedulerTask
from heteps.servers.server import Server, ServerOptions
from heteps.servers.stores.cuda import device_name
from heteps.transport.admin_client import AdminClient
from heteps.transport.auth import tokens
from heteps.transport.threads import DaemonExecutor

T = TypeVar("T")
_POLL_SECONDS = 0.05


@options.with_flags
def server(
    *,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Port 0 takes any. Default: 127.0.0.1, on 7070 or, with --join, any port."),
    ] = None,
    join: Annotated[
        str | None, Option(metavar="HOST:PORT,...", help="The job to join. Without it this server is the first.")
    ] = None,
    name: Annotated[str | None, Option(metavar="MEMBER", help="Which member of the cluster file this is.")] = None,
    memory: Annotated[str | None, Option(metavar="32Gi", help="A hard limit. Default: this machine's.")] = None,
    bandwidth: Annotated[str | None, Option(metavar="10Gbit", help="Of this machine's network.")] = None,
    share: Annotated[float | None, Option(metavar="N", help="Its part of the model, against the others'.")] = None,
    device: Annotated[
        str | None, Option(metavar="cpu|cuda:0", help="Where shards are kept. Default: cpu, or its group's GPU.")
    ] = None,
    flags: ServerFlags,
) -> None:
    """Hold shards for one job, and exit when it ends.

    The first server also coordinates. Tell it whom to wait for with --cluster, or --servers and --workers.
    Under an engine, give every server the same flags: each finds its name and its job.
    SIGTERM or Ctrl-C drains a server, and a second one stops it at once.
    """
    of_job = ["cluster", "servers", "workers", "copies", "silence", "checkpoint-every"]
    if not settings.text(settings.SUPERVISED):  # a launcher cannot know which server will coordinate at the end
        of_job.append("report")
    if join:
        for flag in flags.given(*of_job):
            raise HetepsError(f"--{flag} is for the job's first server, which is the one without --join.")
    if share is not None and not 0 < share < float("inf"):
        raise HetepsError(f"--share must be a number above 0, not {share}.")
    if flags.report:
        report_file.check_writable(flags.report, flags.cluster)
    own = ServerOptions(
        name or settings.text(settings.NAME),
        _quantity("--memory", units.parse_memory, memory),
        _quantity("--bandwidth", units.parse_bandwidth, bandwidth),
        share,
        None if device is None else device_name(device),
    )
    address = Address.parse(listen) if listen else None
    task = None if join else _task(has_listen=bool(listen))
    config, linger = flags.config(task), flags.linger_seconds(task)
    if task:
        name = own.name or server_name(task, config.cluster)
        own, binding = replace(own, name=name), binding_of(task, config, name)
    else:
        binding = ServerBinding(Address(LOOPBACK, 0 if join else FIRST_PORT), Address.parse_list(join) if join else [])
    binding = binding._replace(listen=address or binding.listen)
    raise Exit(_serve(binding, config, own, flags, linger))


def _task(*, has_listen: bool) -> SchedulerTask | None:
    """This server's task. With --listen it may have been started by hand, from within a worker's task."""
    task = detect()
    return task if task and not task.is_only_task and (task.role == "server" or not has_listen) else None


def _quantity(flag: str, parse: Callable[[str], T], text: str | None) -> T | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise HetepsError(f"{flag}: {error}") from None


@options.with_flags
def node(
    script: options.Script,
    arguments: options.Arguments = None,
    *,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="For a server. Default: where the engine has it.")
    ] = None,
    flags: ServerFlags,
) -> None:
    """Be the server or the worker that this task of Slurm, MPI, Kubernetes or TonY is meant to be.

    Give every task the same command. A server does not read the script.
    """
    task, name = detect(), settings.text(settings.NAME)
    config = flags.config(task)
    chosen = config.cluster
    address, linger = Address.parse(listen) if listen else None, flags.linger_seconds(task)
    variables = {settings.TIMEOUT: str(config.deadlines.timeout)}
    if task and task.role == "evaluator" and not name:
        _check_script(script, "The evaluator")
        if not settings.text(settings.ADDRESS):  # the script may not know the servers' types without the file
            variables[settings.ADDRESS] = ",".join(map(str, task.servers(chosen)))
        _become_script(script, arguments, variables, "The evaluator")
    if task and not name:
        name = task.member(chosen)
    if not name:
        raise HetepsError(
            "No engine that heteps knows has started this process. Start it with srun, mpirun, horovodrun, TonY, "
            f"TF_CONFIG or in a JobSet; or set {settings.NAME} and {settings.ADDRESS}; or use `heteps run`."
        )
    group = group_of(chosen, name)
    os.environ.update(group.env | _devices(task, chosen, name))
    if isinstance(group, ServerGroup):
        binding = binding_of(task, config, name)
        binding = binding._replace(listen=address or binding.listen)
        raise Exit(_serve(binding, config, ServerOptions(name), flags, linger))
    _check_script(script, name)
    addresses = job_addresses(task, chosen, name, config.deadlines.timeout)
    variables |= {settings.NAME: name, settings.ADDRESS: ",".join(map(str, addresses))}
    _become_script(script, arguments, variables, name)


def _devices(task: SchedulerTask | None, cluster: Cluster, name: str) -> dict[str, str]:
    """A member's device variables. There are none if the scheduler, or the user who named it, assigns devices."""
    here: list[str] | None = [name]
    if devices.asked(name, group_of(cluster, name)):
        here = task.neighbours(cluster) if task and not settings.text(settings.NAME) else None
    return DeviceAssignment(cluster, os.environ, here=here).variables().get(name, {}) if here else {}


def _check_script(script: Path, who: str) -> None:
    if not script.is_file():
        raise HetepsError(f"{who} has no script {script}. Give the path of a Python file, after all options.")


def _become_script(script: Path, arguments: list[str] | None, variables: dict[str, str], who: str) -> None:
    """Run the script with the job's seed, for which it waits until the first server is up."""
    variables = {**os.environ, **variables}
    if addresses := variables.get(settings.ADDRESS):
        admin = AdminClient(who, Address.parse_list(addresses), float(variables[settings.TIMEOUT]))
        with closing(admin), suppress(JobEnded):  # the script hears of that itself
            variables |= environment.seeds(variables, admin.seed)
    become([sys.executable, "-P", "-m", "heteps.cli.script", str(script), *(arguments or [])], variables)


def _serve(binding: ServerBinding, config: JobConfig, own: ServerOptions, flags: ServerFlags, linger: float) -> int:
    """Serve until the job ends or a signal comes, and return the exit code.

    A server that joins a job uses only the timeout and the folder of `config`.
    """
    if flags.report and not binding.join:
        report_file.check_writable(flags.report)
    exporter = Exporter(flags.metrics)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda got, frame: signals.append(got))
    tokens.adopt(binding.join)
    with tokens.when_lacking("insecure" if flags.insecure else "loopback"):
        server = Server(binding.listen, config.deadlines.timeout, binding.join or config, own, config.folder)
    print(f"{LISTENING}{server.address}", flush=True)
    exporting = exporter.serving(
        lambda: server.status(history=False) if server.coordinates else None, lambda line: print(line, flush=True)
    )
    with server, exporting, binding.rendezvous.published(server.address) if binding.rendezvous else nullcontext():
        return _until_exit(server, signals, flags.report, linger)


def _until_exit(server: Server, signals: Sequence[int], report: Path | None, linger: float) -> int:
    """If a signal stops the server, the job fails; but after SIGTERM, one that can wait for a restart does so."""
    try:
        try:
            ended = _until_ended(server, signals)
            if not ended:
                server.stop(fail=signals[0] == signal.SIGINT or not server.replaceable)
        finally:
            if report and (status := server.status()):
                report_file.write(report, status)
        _conclude(server)
        deadline = time.monotonic() + linger
        while server.coordinates and not signals and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    finally:
        server.stop()
    return 0 if ended else 128 + signals[0]


def _conclude(server: Server) -> None:
    """Print the closing lines of a finished job, if this server coordinates it and no launcher prints them."""
    status = server.status(history=False) if server.coordinates and not settings.text(settings.SUPERVISED) else None
    if status and status.state == "finished" and status.bottleneck:
        Display(settings.DEFAULT_TIMEOUT).conclude(status, None)


def _until_ended(server: Server, signals: Sequence[int]) -> bool:
    """Wait until the job ends or the server is drained. A first signal starts a drain, and a second gives up."""
    draining = None
    while not server.wait(_POLL_SECONDS):
        if len(signals) > 1:
            return False
        if signals and draining is None:
            draining = DaemonExecutor().submit(server.drain)
        elif draining and draining.done():
            try:
                draining.result()
            except HetepsError as error:
                print(f"heteps: {error}", file=sys.stderr)
                return False
    return True
