"""`heteps run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from heteps import settings
from heteps.cli import options
from heteps.errors import HetepsError
from heteps.launch import local
from heteps.launch.report import check_writable


def run(
    script: Annotated[Path, Argument(metavar="SCRIPT", help="The Python script that every worker runs.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[ARG]...", help="Passed to the script.")] = None,
    cluster: options.ClusterFile = None,
    servers: options.Servers = None,
    workers: options.Workers = None,
    report: options.Report = None,
    timeout: options.Timeout = None,
) -> None:
    """Start a cluster of processes on this machine, and train on it."""
    chosen = options.chosen_cluster(cluster, servers, workers)
    if not script.is_file():
        raise HetepsError(f"There is no script {script}. Give the path of a Python file, after all options.")
    if report:
        check_writable(report, script, cluster)
    command = [str(script), *(arguments or [])]
    raise Exit(local.run(chosen, command, settings.timeout(timeout), report))
