"""`heteps run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from heteps.cli import options
from heteps.errors import HetepsError
from heteps.launch import course
from heteps.launch.local import Local
from heteps.launch.report import check_writable


def run(
    script: Annotated[Path, Argument(metavar="SCRIPT", help="The Python script that every worker runs.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[ARG]...", help="Passed to the script.")] = None,
    cluster: options.ClusterFile = None,
    servers: options.Servers = None,
    workers: options.Workers = None,
    checkpoint_dir: options.CheckpointDir = None,
    checkpoint_every: options.CheckpointEvery = None,
    copies: options.Copies = None,
    max_restarts: Annotated[int, Option(min=0, metavar="N", help="Of each member that is killed.")] = 3,
    silence: options.Silence = None,
    report: options.Report = None,
    timeout: options.Timeout = None,
) -> None:
    """Start a cluster of processes on this machine, and train on it."""
    chosen = options.chosen_cluster(cluster, servers, workers)
    policy = options.chosen_policy(chosen, timeout, silence, copies, checkpoint_dir, checkpoint_every)
    if not script.is_file():
        raise HetepsError(f"There is no script {script}. Give the path of a Python file, after all options.")
    if report:
        check_writable(report, script, cluster)
    command = [str(script), *(arguments or [])]
    raise Exit(course.run(Local(chosen), policy, command, max_restarts, report))
