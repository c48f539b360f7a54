"""The commands that say what a cluster would do, and start nothing: `heteps plan` and `heteps simulate`."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from heteps import optimizers
from heteps.cli import options
from heteps.cli.models import assume, chosen_mode, saved_variables
from heteps.config import machine
from heteps.config.arguments import number
from heteps.config.cluster import Cluster
from heteps.coordinator.placement.preview import preview
from heteps.errors import HetepsError, Unsupported, listed
from heteps.monitoring.text import plan_lines
from heteps.prediction import forecast
from heteps.prediction.fleet import Workload
from heteps.prediction.text import forecast_lines, what_if_lines
from heteps.protocol.layout import Variable
from heteps.protocol.messages.training import ModelSignature
from heteps.protocol.status import to_json
from heteps.testing import hardware
from heteps.workers.local.variables import for_mode
from heteps.workers.modes import checked_mode

_PARAMETERS = "1M"
_JITTER = 0.1
_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}

_MODEL = "A saved Keras model, or a .safetensors file."
_DEFAULT_MODE = "(default async; local for a safetensors file, or if Keras runs on PyTorch or JAX)"

Each = list[str] | None


def plan(
    model: Annotated[Path, Argument(metavar="MODEL.keras", help=f"{_MODEL} A Keras model is best compiled.")],
    cluster: options.ClusterFile = None,
    servers: options.Servers = None,
    workers: options.Workers = None,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="The batch_size given to fit.")] = 32,
    mode: Annotated[
        str | None, Option("--mode", metavar="MODE", help=f"async, local, bounded or sync {_DEFAULT_MODE}.")
    ] = None,
    optimizer: Annotated[str | None, Option(metavar="NAME", help="With a safetensors file (default adam).")] = None,
    checkpoint_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Count the memory that checkpoints take. The folder is not opened.")
    ] = None,
    copies: options.Copies = None,
    json: options.Json = False,
) -> None:
    """Show where a model's bytes would go, and why, without starting anything."""
    config = options.JobFlags(
        cluster=cluster, servers=servers, workers=workers, checkpoint_dir=checkpoint_dir, copies=copies
    ).config()
    consistency = checked_mode(chosen_mode(model, mode), None, "full", ("async", "local", "bounded", "sync"))
    variables, tables = saved_variables(model, consistency.name, optimizer)
    signature = ModelSignature(for_mode(variables, consistency), batch_size, consistency)
    result = preview(signature, tables, config, machine.memory())
    print(to_json(result) if json else "\n".join(plan_lines(result)))


def _each(metavar: str, text: str) -> Any:
    return Option(metavar=f"[NAME=]{metavar}", help=text)


def simulate(
    model: Annotated[Path | None, Argument(metavar="[MODEL.keras]", help=_MODEL)] = None,
    cluster: options.ClusterFile = None,
    servers: options.Servers = None,
    workers: options.Workers = None,
    parameters: Annotated[str | None, Option(metavar="N", help="In place of a model: its size, such as 25M.")] = None,
    optimizer: Annotated[
        str | None, Option(metavar="NAME", help="With --parameters or a safetensors file (default adam).")
    ] = None,
    batch_size: Annotated[int, Option(min=1, max=2**20, metavar="N", help="The batch_size given to fit.")] = 32,
    mode: Annotated[
        str | None, Option("--mode", metavar="MODE", help=f"async, local, auto, bounded or sync {_DEFAULT_MODE}.")
    ] = None,
    max_staleness: Annotated[float | None, Option(metavar="N", help="For bounded mode (default 4).")] = None,
    step_seconds: Annotated[
        float | None, Option(metavar="S", help="How long a worker with no --speed computes its batch (default 0.01).")
    ] = None,
    speed: Annotated[Each, _each("N", "Examples a second that a worker computes.")] = None,
    overhead: Annotated[Each, _each("S", "Seconds of a worker's step beyond that, whatever its batch.")] = None,
    jitter: Annotated[Each, _each("X", f"The relative spread of a step's time (default {_JITTER}).")] = None,
    bandwidth: Annotated[Each, _each("RATE", "Of a card that the cluster file leaves out (default 10Gbit).")] = None,
    delay: Annotated[Each, _each("S", f"Seconds one way (default {hardware.DELAY:g}).")] = None,
    apply_seconds: Annotated[
        Each, _each("S", f"A server's time for any push (default {hardware.APPLY_SECONDS:g}).")
    ] = None,
    apply_rate: Annotated[
        Each, _each("N", f"Bytes that a server applies a second (default {hardware.APPLY_RATE:g}).")
    ] = None,
    steps: Annotated[int, Option(min=1, max=10**6, metavar="N", help="Steps of the epoch, for each worker.")] = 100,
    seed: Annotated[int, Option(min=0, metavar="N", help="Of the jitter.")] = 0,
    what_if: Annotated[bool, Option(help="Also try one more member in each group.")] = True,
    json: options.Json = False,
) -> None:
    """Predict a cluster's speed, bottleneck and staleness, by running heteps in virtual time.

    An option with [NAME=] may be repeated. NAME is a group or a member, and a bare value is for all the others.
    """
    chosen = options.chosen_cluster(cluster, servers, workers)
    if model and parameters is not None:
        raise HetepsError(f"{model} already has a size. Leave out --parameters.")
    consistency = checked_mode(chosen_mode(model, mode), max_staleness, "full")
    seconds = hardware.STEP_SECONDS if step_seconds is None else number("--step-seconds", step_seconds, positive=True)
    numbers = {"speed": speed, "overhead": overhead, "jitter": jitter, "delay": delay}
    numbers |= {"apply_seconds": apply_seconds, "apply_rate": apply_rate}
    machines = {key: _by_name(key, given, float) for key, given in numbers.items()}
    machines["bandwidth"] = _by_name("bandwidth", bandwidth, str)
    machines["jitter"].setdefault(hardware.OTHERS, _JITTER)
    given = hardware.described(chosen, chosen.server_members, chosen.worker_members, machines)
    untimed = [name for name in chosen.worker_members if not given[name].speed]
    if step_seconds is not None and not untimed:
        raise HetepsError("--step-seconds is for workers with no --speed, and all have one. Leave it out.")
    variables = _variables(model, parameters, optimizer, consistency.name)
    if untimed and step_seconds is None:
        assume(f"that {listed(untimed, 3)} compute a batch in {seconds:g} s. Give --step-seconds or --speed")
    speeds = hardware.usual_speeds(chosen, batch_size, seconds)
    _show(chosen, Workload(variables, batch_size, consistency, speeds, machines, steps, seed), what_if, json)


def _show(cluster: Cluster, workload: Workload, what_if: bool, json: bool) -> None:
    result = forecast.forecast(cluster, workload)
    if not json:  # at once, since each group then costs another run
        print("\n".join(forecast_lines(result)), flush=True)
    result.what_if = forecast.what_if(cluster, workload, result) if what_if else []
    if json:
        print(to_json(result))
    elif what_if:
        print("\n".join(what_if_lines(result)))


def _by_name(key: str, given: Sequence[str] | None, parse: Callable[[str], object]) -> dict[str, object]:
    option, values = f"--{key.replace('_', '-')}", {}
    for entry in given or ():
        name, _, text = entry.rpartition("=")
        if (name or hardware.OTHERS) in values:
            raise HetepsError(f"{option} is given twice for {name or 'everyone'}. Keep one.")
        try:
            values[name or hardware.OTHERS] = parse(text)
        except ValueError:
            raise HetepsError(f"{option} takes a number, or NAME=NUMBER, not '{entry}'.") from None
    return values


def _variables(model: Path | None, parameters: str | None, optimizer: str | None, mode: str) -> list[Variable]:
    if model:
        variables, tables = saved_variables(model, mode, optimizer)
        if tables:
            raise Unsupported(f"simulating the table '{tables[0].name}'", "Give --parameters for the dense part.")
        return variables
    if parameters is None:
        assume(f"{_PARAMETERS} parameters. Give a saved model, or --parameters")
        parameters = _PARAMETERS
    match = re.fullmatch(r"(\d[\d_]{0,17}(?:\.\d+)?(?:e\d\d?)?)([kmb]?)", parameters.lower())
    count = round(float(match[1].replace("_", "")) * _MULTIPLES[match[2]]) if match else 0
    if not 1 <= count <= 1e13:
        raise HetepsError(f"--parameters must be a count such as 50000, 25M or 1.5B, not '{parameters}'.")
    return [
        Variable(
            "model", (count,), "float32", 4, optimizers.named("adam" if optimizer is None else optimizer, {}).spec()
        )
    ]
