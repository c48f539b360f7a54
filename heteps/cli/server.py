"""`heteps server`."""

import signal
from collections.abc import Callable
from typing import Annotated, TypeVar

from typer import Exit, Option

from heteps import settings, units
from heteps.address import LOOPBACK, Address
from heteps.cli import options
from heteps.errors import HetepsError, Unsupported
from heteps.launch import report as reports
from heteps.launch.fleet import LISTENING
from heteps.links import tokens
from heteps.servers.server import Offer, Server

T = TypeVar("T")

FIRST_PORT = 7070


def server(
    listen: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="Port 0 takes any. Default: 127.0.0.1, on 7070 or, with --join, any port.",
        ),
    ] = None,
    join: Annotated[
        str | None,
        Option(metavar="HOST:PORT,...", help="The job to join. Without it this server is the first."),
    ] = None,
    name: Annotated[str | None, Option(metavar="MEMBER", help="Which member of the cluster file this is.")] = None,
    memory: Annotated[str | None, Option(metavar="32Gi", help="A hard limit. Default: this machine's.")] = None,
    bandwidth: Annotated[str | None, Option(metavar="10Gbit", help="Of this machine's network.")] = None,
    share: Annotated[float | None, Option(metavar="N", help="Its part of the model, against the others'.")] = None,
    device: Annotated[str, Option(metavar="cpu", help="Where shards are kept.")] = "cpu",
    insecure: Annotated[
        bool, Option("--insecure", help="Listen beyond loopback with no HETEPS_TOKEN, and so admit anyone.")
    ] = False,
    cluster: options.ClusterFile = None,
    servers: options.Servers = None,
    workers: options.Workers = None,
    report: options.Report = None,
    timeout: options.Timeout = None,
) -> None:
    """Hold shards for one job, and exit when it ends.

    The first server also coordinates. Tell it whom to wait for with --cluster, or --servers and --workers.
    """
    if device.lower() != "cpu":
        raise Unsupported(f"--device {device}", "Servers keep their shards in main memory: leave it out.")
    for flag, value in {"cluster": cluster, "servers": servers, "workers": workers, "report": report}.items():
        if join and value:
            raise HetepsError(f"--{flag} is for the job's first server, which is the one without --join.")
    if share is not None and not 0 < share < float("inf"):
        raise HetepsError(f"--share must be a number above 0, not {share}.")
    if report:
        reports.check_writable(report, cluster)
    offer = Offer(
        name or settings.text(settings.NAME),
        _quantity("--memory", units.parse_memory, memory),
        _quantity("--bandwidth", units.parse_bandwidth, bandwidth),
        share,
    )
    address = Address.parse(listen) if listen else Address(LOOPBACK, 0 if join else FIRST_PORT)
    chosen = options.chosen_cluster(cluster, servers, workers)
    others = Address.parse_list(join) if join else []

    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))
    tokens.adopt(others)
    with tokens.when_lacking("insecure" if insecure else "loopback"):
        running = Server(address, settings.timeout(timeout), offer, others, chosen)
    try:
        print(f"{LISTENING}{running.address}", flush=True)
        while not signals and not running.wait(0.05):
            pass
    finally:
        running.stop()
        if report:
            reports.write(report, running.status())
    if signals:
        raise Exit(128 + signals[0])


def _quantity(flag: str, parse: Callable[[str], T], text: str | None) -> T | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise HetepsError(f"{flag}: {error}") from None
