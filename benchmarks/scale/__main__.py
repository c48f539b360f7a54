"""`make scale`: the start of a long epoch, and the load on the coordinator of a large simulated job."""

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Annotated

import typer

from benchmarks import program
from benchmarks.report import Report, Target
from benchmarks.scale import first_step
from benchmarks.speed.results import hardware
from tests.support.commands import output_of
from tests.support.coordinator_load import Cost, Load, measure

_EXAMPLES, _TURNS = (1000, 10**9), 3
_STEP_SECONDS = 1.0
_EPOCHS, _STEPS = 2, 10  # of each worker, in an epoch
_BARRIER_EPOCHS = 8
_OTHER_COLLECTIVES = 2  # a declaration, and the barrier after the last epoch
_LINEAR = 1.5  # how much more an arrival may cost in a fleet that is 8 times as large

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    workers: Annotated[int, typer.Option(min=8)] = 1000,
    servers: Annotated[int, typer.Option(min=3)] = 100,
) -> None:
    """Measure the start of an epoch, a barrier at four sizes of fleet, and a whole job with and without copies."""
    print(hardware(), end="\n\n")
    print(_first_steps(), flush=True)
    print(_barriers([workers // 8, workers // 4, workers // 2, workers]), flush=True)
    for copies in (1, 2):
        load = measure(
            _timed, workers, servers, epochs=_EPOCHS, steps=_STEPS, step_seconds=_STEP_SECONDS, copies=copies
        )
        print(_job(f"{workers:,} workers and {servers:,} servers, with --copies {copies}", load), flush=True)


def _first_steps() -> Report:
    def seconds(kind: str, examples: int) -> float:
        command = sys.executable, "-m", first_step.__name__, kind, str(examples)
        return median(float(output_of(*command)) for _ in range(_TURNS))

    times = {kind: [seconds(kind, examples) for examples in _EXAMPLES] for kind in first_step.KINDS}
    rows = [["Examples", *(f"{n:,}" for n in _EXAMPLES)], *([k, *(f"{s:.3f}" for s in v)] for k, v in times.items())]
    longest = max(each[-1] for each in times.values())
    return Report("Seconds until the first step", rows, [Target("Within a second", f"{longest:.2f} s", longest < 1)])


@contextmanager
def _timed(cost: Cost) -> Iterator[None]:
    """A collection of garbage is left until afterwards, since it would go through all the simulated machines."""
    gc.disable()
    started = time.thread_time()
    yield
    cost.spent += time.thread_time() - started
    gc.enable()


def _barriers(fleets: list[int]) -> Report:
    seconds = {}
    for workers in fleets:
        costs = measure(_timed, workers, 1, epochs=_BARRIER_EPOCHS, steps=1, step_seconds=_STEP_SECONDS).costs
        seconds[workers] = costs["Arrive"].spent / (_BARRIER_EPOCHS + _OTHER_COLLECTIVES)
    rows = [["Workers", *(f"{n:,}" for n in fleets)], ["Milliseconds", *(f"{1000 * s:.1f}" for s in seconds.values())]]
    growth = seconds[fleets[-1]] / fleets[-1] / (seconds[fleets[0]] / fleets[0])
    target = Target(f"An arrival, most over fewest: at most {_LINEAR}x", f"{growth:.2f}x", growth <= _LINEAR)
    return Report("One barrier, with its replies", rows, [target])


def _job(title: str, load: Load) -> Report:
    seconds, costs = load.result.seconds, load.costs
    whole = Cost(*(sum(vars(cost)[name] for cost in costs.values()) for name in vars(Cost())))
    rows = [["Request", "A second", "µs each", "Of one core", "Replies, MB/s"]]
    for kind, cost in [*sorted(costs.items(), key=lambda item: -item[1].spent), ("All", whole)]:
        rate, each = f"{cost.requests / seconds:,.0f}", f"{1e6 * cost.spent / cost.requests:,.0f}"
        rows.append([kind, rate, each, f"{cost.spent / seconds:.1%}", f"{cost.sent / seconds / 1e6:.2f}"])
    target = Target("Less than one core", f"{whole.spent / seconds:.0%}", whole.spent < seconds)
    return Report(f"{title}: {load.result.messages:,} messages in {seconds:.1f} virtual seconds", rows, [target])


if __name__ == "__main__":
    program.run(app)
