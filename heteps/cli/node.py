"""`heteps node`, which makes an engine's task the member that it is meant to be."""

import os
import sys
from contextlib import closing, suppress
from typing import Annotated

from typer import Exit, Option

from heteps.cli import options
from heteps.cli.options import ServerFlags
from heteps.cli.serving import serve
from heteps.config import devices, settings
from heteps.config.address import Address
from heteps.config.cluster import Cluster, Group, ServerGroup
from heteps.config.program import Program
from heteps.errors import HetepsError, JobEnded
from heteps.launch import environment, output_filter
from heteps.launch.device_assignment import DeviceAssignment
from heteps.launch.output import OutputOptions, Shown
from heteps.schedulers.discovery import become, binding_of, group_of, job_addresses
from heteps.schedulers.registry import detect
from heteps.schedulers.task import SchedulerTask
from heteps.servers.server import ServerOptions
from heteps.transport.admin_client import AdminClient


@options.with_flags
def node(
    script: options.Script,
    arguments: options.Arguments = None,
    *,
    module: options.Module = False,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="For a server. Default: where the engine has it.")
    ] = None,
    flags: ServerFlags,
    unshared: Annotated[
        bool,
        Option("--unshared", help="Only the first server has --checkpoint-dir. Workers send it what they save there."),
    ] = False,
    output: options.Output = Shown.ALL,
    log_dir: options.LogDir = None,
) -> None:
    """Be the server or the worker that this task of Slurm, MPI, torchrun, Kubernetes or TonY is meant to be.

    Give every task the same command. A server does not read the script.
    """
    task, name, program = detect(), settings.text(settings.NAME), options.program(script, arguments, module)
    config, shown = flags.config(task), OutputOptions(output, log_dir)
    chosen = config.cluster
    if unshared and (config.copies > 1 or not config.folder):
        raise HetepsError("--unshared needs --checkpoint-dir, and not --copies 2, under which any server may write it.")
    address, linger = Address.parse(listen) if listen else None, flags.linger_seconds(task)
    variables = {settings.TIMEOUT: str(config.deadlines.timeout)}
    if unshared and config.folder:
        variables[settings.DELIVER] = config.folder
    if task and task.role == "evaluator" and not name:
        program.check("The evaluator has no")
        if not settings.text(settings.ADDRESS):  # the script may not know the servers' types without the file
            variables[settings.ADDRESS] = ",".join(map(str, task.servers(chosen)))
        output_filter.start("evaluator", shown, is_chief=False)
        _become_script(program, variables, "The evaluator")
    if task and not name:
        name = task.member(chosen)
    if not name:
        raise HetepsError(
            "No engine that heteps knows has started this process. Start it with srun, mpirun, horovodrun, torchrun, "
            f"TonY, TF_CONFIG or in a JobSet; or set {settings.NAME} and {settings.ADDRESS}; or use `heteps run`."
        )
    group, serves_first = group_of(chosen, name), name == next(iter(chosen.server_members))
    os.environ.update(devices.memory_growth(chosen, group) | dict(os.environ) | group.env)
    os.environ.update(_devices(task, chosen, name, group))
    output_filter.start(name, shown, is_chief=environment.is_likely_shown(chosen, name))
    if serves_first:
        for remark in environment.not_applied(chosen, ["hosts"], "the engine has placed the members"):
            print(f"heteps: {remark}", file=sys.stderr)
    if isinstance(group, ServerGroup):
        binding = binding_of(task, config, name)
        binding = binding._replace(listen=address or binding.listen)
        raise Exit(
            serve(binding, config, ServerOptions(name), flags, linger, has_only_folder=unshared and serves_first)
        )
    program.check(f"{name} has no")
    addresses = job_addresses(task, chosen, name, config.deadlines.timeout)
    variables |= {settings.NAME: name, settings.ADDRESS: ",".join(map(str, addresses))}
    _become_script(program, variables, name)


def _devices(task: SchedulerTask | None, cluster: Cluster, name: str, group: Group) -> dict[str, str]:
    """A member's device variables. There are none if the scheduler, or the user who named it, assigns devices."""
    here: list[str] | None = [name]
    if devices.asked(name, group):
        here = task.neighbours(cluster) if task and not settings.text(settings.NAME) else None
    return DeviceAssignment(cluster, os.environ, here=here).variables().get(name, {}) if here else {}


def _become_script(program: Program, variables: dict[str, str], who: str) -> None:
    """Run the script with the job's seed, for which it waits until the first server is up."""
    variables = {**os.environ, **variables}
    if addresses := variables.get(settings.ADDRESS):
        admin = AdminClient(who, Address.parse_list(addresses), float(variables[settings.TIMEOUT]))
        with closing(admin), suppress(JobEnded):  # the script hears of that itself
            variables |= environment.seeds(variables, admin.seed)
    become([sys.executable, "-P", "-m", "heteps.cli.script", *program.command], variables)
