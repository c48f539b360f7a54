"""The search for a peer's settings: coordinate descent on the held-out loss after a fixed time.

Every candidate trains for as many rounds as fit into that time, by its measured seconds a round. Before each sweep
over the knobs, the time is set to what the best candidate so far needs for one machine's loss.
"""

import math
from statistics import mean, quantiles

from msgspec.structs import asdict, replace

from benchmarks.peers.choices import Choice
from benchmarks.peers.lengths import equivalent_epochs
from benchmarks.peers.runs import Runs
from benchmarks.peers.spaces import Point, Space
from benchmarks.peers.training import AnyEngine, DiLoCo
from benchmarks.peers.workloads import BATCHES, EPOCHS

SEEDS = (100, 101, 102)  # which the reported runs do not use
_FINALISTS = 3  # at most, which are trained with every seed
_TOLERANCE = 1.2  # the factor by which the time may be off, and by which a finalist may be slower than the best
_TIMED_STEPS = 50  # on the fastest worker, at most
_TIMED_ROUNDS = (4, 30)  # at least, and at most


class Search:
    """The search of one peer's space, for one workload and fleet."""

    def __init__(self, runs: Runs, space: Space) -> None:
        self._runs, self._space = runs, space
        self._seconds = EPOCHS * BATCHES * runs.fleet.fastest_step_seconds * runs.fleet.limit**-0.5
        self._tried: set[AnyEngine] = set()
        self._losses: dict[AnyEngine, float] = {}  # after the present time

    def choose(self, sweeps: int) -> Choice:
        if not self._space.knobs:
            return Choice(self._engine(self._space.starts[0]), EPOCHS, 1, {})
        best = min(self._space.starts, key=self._loss)
        for _ in range(sweeps):
            self._settle(before := best)
            for knob in self._space.knobs:
                best = self._descend(best, knob)
            if best == before:
                break
        finalists = sorted(self._losses, key=self._losses.__getitem__)[:_FINALISTS]
        least = self._shortfall(self._losses[finalists[0]])
        finalists = [each for each in finalists if self._shortfall(self._losses[each]) < _TOLERANCE * least]
        seeds = SEEDS if len(finalists) > 1 else SEEDS[:1]
        losses = {each: mean(self._runs.loss(each, self._rounds(each), seed) for seed in seeds) for each in finalists}
        engine = min(finalists, key=losses.__getitem__)
        epochs = self._rounds(engine) * engine.round_examples / self._runs.workload.examples
        return Choice(engine, round(epochs * self._shortfall(losses[engine]), 1), len(self._tried), self._values())

    def _settle(self, point: Point) -> None:
        for _ in range(2):
            factor = self._shortfall(self._loss(point))
            if 1 / _TOLERANCE < factor < _TOLERANCE:
                return
            self._seconds *= min(max(factor, 1 / 2), 2)
            self._losses.clear()

    def _shortfall(self, loss: float) -> float:
        """The factor by which a run is too short for the target, if its curve has the shape of one machine's."""
        lengths = (EPOCHS // 2, EPOCHS)
        curve = {epochs: mean(self._runs.loss_alone(epochs, seed) for seed in SEEDS) for epochs in lengths}
        return EPOCHS / max(equivalent_epochs(curve, loss), 1e-3)

    def _descend(self, best: Point, knob: str) -> Point:
        """Move one knob for as long as the loss falls: up, or else down."""
        values, start = self._space.knobs[knob], best
        index = min(range(len(values)), key=lambda each: abs(values[each] - best[knob]))
        for way in (values[index + 1 :], values[:index][::-1]):
            for value in way:
                if self._loss(point := {**best, knob: value}) >= self._loss(best):
                    break
                best = point
            if best != start:
                break
        return best

    def _loss(self, point: Point) -> float:
        self._tried.add(engine := self._engine(point))
        self._losses[engine] = self._runs.loss(engine, self._rounds(engine), SEEDS[0])
        return self._losses[engine]

    def _engine(self, point: Point) -> AnyEngine:
        workload, speeds = self._runs.workload, self._runs.fleet.speeds
        return max(
            (self._space.build({**point, **rest}, workload, speeds) for rest in self._space.by_time), key=self._rounds
        )

    def _rounds(self, engine: AnyEngine) -> int:
        """Those that fit into the time. A round's is the lower quartile, since other work may disturb a search."""
        timed = replace(engine, rate=self._runs.workload.rate)  # without what has no bearing on the time
        if isinstance(timed, DiLoCo):
            timed = replace(timed, alpha=0, outer_rate=0.5, outer_momentum=0.5)
        steps = engine.round_steps[0] * engine.batches[0] / self._runs.workload.batch
        least, most = _TIMED_ROUNDS
        first, *others = self._runs.timed(timed, min(max(math.ceil(_TIMED_STEPS / steps), least), most)).seconds
        each = quantiles(others, method="inclusive")[0]
        return max(round((self._seconds - (first - each if engine.shared_steps else 0)) / each), 1)

    def _values(self) -> dict[str, list[float]]:
        rows = [asdict(engine) for engine in self._tried]
        return {
            name: sorted({row[name][0] if isinstance(row[name], tuple) else row[name] for row in rows})
            for name in sorted(rows[0])
        }
