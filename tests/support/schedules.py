"""Random schedules of faults, each from one seed, judged by exact counts.

`python -m tests.support.schedules FIRST STOP` runs a range of seeds, as `make sweep` does.
"""

import random
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

from heteps.testing import Fault, SimulatedCluster
from tests.support.accumulating import accumulating
from tests.support.counting_table import counting_rows
from tests.support.simulated_jobs import count

EXAMPLES, EPOCHS, SECONDS, SILENCE = 480, 3, 24, 3
GUARDS = ("none", "copies", "checkpoints", "copies", "both", "resume")
APART = 12  # seconds between two losses of a server: its copy must be rebuilt in between


class Schedule:
    def __init__(self, seed, *, local=False):
        self.random = chance = random.Random(seed)
        self.seed, self.guard = seed, GUARDS[seed % len(GUARDS)]
        self.mode = chance.choice(["async", "async", "bounded"])
        if local:
            self.mode = "local"
        self.servers = [f"s-{i}" for i in range(chance.randint(*(3, 5) if self.copies > 1 else (1, 3)))]
        self.workers = [f"w-{i}" for i in range(chance.randint(2, 4))]
        self.faults = []
        self._noise()
        if self.guard == "resume":
            self._restart_everything()
        else:
            self._of_workers()
            self._of_servers()

    @property
    def copies(self):
        return 2 if self.guard in ("copies", "both") else 1

    def loses_workers(self, report):
        """Whether a worker has died, or has been away for so long that the job has gone on without it."""
        dies = any(fault.kind in ("kill", "drain") and "w-" in str(fault.member) for fault in self.faults)
        return dies or any(re.match(r"w-\d+ (?!has joined)", event["text"]) for event in report["events"])

    def run(self):
        chance = random.Random(self.seed)
        rate = EXAMPLES * EPOCHS / SECONDS / len(self.workers)
        cluster = SimulatedCluster(
            {
                "servers": {"s": {"replicas": len(self.servers), "share": 1}},
                "workers": {"w": {"replicas": len(self.workers)}},
            },
            seed=self.seed,
            faults=self.faults,
            copies=self.copies,
            checkpoint_every=None if self.guard in ("none", "copies") else chance.uniform(1, 5),
            silence=SILENCE,
            timeout=60,
            speed={"*": rate * 1.3} | {name: rate * chance.uniform(0.7, 2) for name in self.workers},
            jitter=0.2,
            # Long enough that faults often fall in the middle of a push.
            delay={"*": 0.002} | {name: chance.uniform(0.001, 0.03) for name in self.servers},
            apply_seconds=0.01,
        )
        return count(cluster, self.mode, examples=EXAMPLES, epochs=EPOCHS)

    def _add(self, *arguments, **settings):
        self.faults.append(Fault(*arguments, **settings))

    def _noise(self):
        for kind, settings in {"drop": {}, "duplicate": {"by": 2.0}, "delay": {"by": 0.2}}.items():
            if self.random.random() < 0.5:
                self._add(kind, chance=self.random.uniform(0.005, 0.04), **settings)

    def _of_workers(self):
        chance = self.random
        spared = chance.choice(self.workers)  # from dying for good
        for name in self.workers:
            at, seconds = chance.uniform(0.5, SECONDS * 0.8), chance.uniform(0.2, 3 * SILENCE)
            match chance.choice(["nothing", "kill", "drain", "pause", "partition", "half"]):
                case "kill" | "drain" as kind:
                    self._add(kind, name, at=at)
                    if name == spared or chance.random() < 0.5:
                        self._add("join", name, at=at + seconds)
                case "pause" | "partition" as kind:
                    self._add(kind, name, at=at, seconds=seconds)
                case "half":
                    self._add("partition", name, peer=chance.choice(self.servers), at=at, seconds=seconds)
        if chance.random() < 0.4:
            self._add("join", f"w-{len(self.workers)}", at=chance.uniform(1, SECONDS))

    def _of_servers(self):
        chance, running, at = self.random, list(self.servers), self.random.uniform(3, 10)
        kinds = ["pause", "partition", "apart", "join", "drain"] + ["kill"] * 3 * (self.guard != "none")
        for extra in range(2):
            name, seconds = chance.choice([running[0], chance.choice(running)]), chance.uniform(0.2, 2 * SILENCE)
            others = [other for other in running if other != name]
            match chance.choice(kinds):
                case "pause" | "partition" as kind:
                    self._add(kind, name, at=at, seconds=seconds)
                case "apart" if others:  # from some servers, while the workers still reach it
                    self._add("partition", name, peer=chance.choice([others, others[:1]]), at=at, seconds=seconds)
                case "join":
                    running.append(f"s-{len(self.servers) + extra}")
                    self._add("join", running[-1], at=at)
                case "drain" if len(others) >= (3 if self.copies > 1 else 1):
                    running.remove(name)
                    self._add("drain", name, at=at)
                case "kill":
                    self._add("kill", name, at=at)
                    if self.copies == 1 or len(others) < 3 or chance.random() < 0.5:
                        self._add("join", name, at=at + seconds)
                    else:
                        running.remove(name)
                    if not others:
                        self._restart_workers_if_none_is_left(at + seconds)
            if not extra and self.guard in ("checkpoints", "both"):
                self._lose_several(running, at + 2 * SILENCE)
            at += APART + chance.uniform(0, 3)

    def _lose_several(self, running, after):
        """Two servers or more die within a moment, perhaps all, and start again."""
        chance = random.Random(f"{self.seed} several")
        if len(running) > 1 and chance.random() < 0.4:
            victims, at = chance.sample(running, chance.choice([2, 2, len(running)])), after + chance.uniform(0.1, 1)
            for name in victims:
                self._add("kill", name, at=at + chance.uniform(0, 1))
                self._add("join", name, at=at + chance.uniform(1, 3))
            if len(victims) == len(running):
                self._restart_workers_if_none_is_left(at + 3)

    def _restart_workers_if_none_is_left(self, at):
        """A job that has lost every member starts over, and then waits for all that its cluster file names."""
        gone = {fault.member for fault in self.faults if fault.kind in ("kill", "drain") and fault.at < at + 1}
        if gone.issuperset(self.workers):
            returning = {fault.member for fault in self.faults if fault.kind == "join"}
            for name in self.workers:
                if name not in returning:
                    self._add("join", name, at=at + 1)

    def _restart_everything(self):
        at, everyone = self.random.uniform(2, SECONDS * 0.7), [*self.servers, *self.workers]
        self._add("kill", everyone, at=at)
        self._add("join", everyone, at=at + 1)


def variations(seed):
    """What a seed's job has beside plain counters: a table, gradient accumulation, a kind of `fit`'s data.

    The seeds take turns, so that each variation meets every guard.
    """
    turn, found = seed // len(GUARDS), {}
    if turn % 3 == 2:
        found["table"] = counting_rows()
    if turn % 12 in (3, 7, 9):
        found["accumulation"] = accumulating(2 + turn % 5)
    if turn % 6 == 1:
        from tests.support.counting_sources import KINDS, counting_source  # it loads TensorFlow

        kind = list(KINDS)[turn // 6 % len(KINDS)]
        found[f"source: {kind}"] = counting_source(kind)
    return found


def judge(seed, *, local=False):
    """Returns how often each kind of fault has fired, and which variations the job had."""
    with ExitStack() as stack:
        chosen = {name: each for name, each in variations(seed).items() if not local or name.startswith("source")}
        entered = {name: stack.enter_context(variation) for name, variation in chosen.items()}
        result = (schedule := Schedule(seed, local=local)).run()
    counts, report = result.weights["counts"], result.report
    if table := entered.get("table"):
        counts = np.concatenate([counts, table.counts.T])
    assert report["state"] == "finished"
    assert all(set(epoch["examples_by_shard"]) == {EXAMPLES} for epoch in report["epochs"])
    assert len(report["epochs"]) == EPOCHS
    assert np.abs(counts - counts.round()).max() < 1e-3
    # In local mode, what a lost worker has pushed to some shards only is trained again, and the report says how much.
    twice, inexact = (counts.round() - EPOCHS).max(axis=0), sum(e["inexact_examples"] for e in report["epochs"])
    assert counts.round().min() == EPOCHS
    assert np.count_nonzero(twice) <= inexact
    assert not inexact or (report["mode"] == "local" and schedule.loses_workers(report))
    fired = Counter(rollback=(report["checkpoints"] or {}).get("rollbacks", 0), local=report["mode"] == "local")
    fired["local, with examples trained twice"] += bool(inexact)
    fired.update(name for name, seen in entered.items() if name != "accumulation" or seen.jobs)
    for fault, times in result.fired.items():
        role = "" if fault.member is None else " of a server" if fault.member[0][0] == "s" else " of a worker"
        fired[fault.kind + role] += bool(times)
    return fired


def _try(seed):
    """A quarter of the schedules are run again in local mode."""
    local = False
    try:
        fired = judge(seed)
        if local := seed // len(GUARDS) % 4 == 1:
            fired += judge(seed, local=True)
        return fired
    except Exception as error:
        print(f"Seed {seed} ({Schedule(seed).guard}{', local' * local}): {error!r:.300}", flush=True)
        return Counter(failed=1)


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        total = sum(pool.map(_try, range(*map(int, sys.argv[1:3])), chunksize=10), Counter())
    print(*(f"{times:7,} {kind}" for kind, times in sorted(total.items())), sep="\n")
    sys.exit(total["failed"] > 0)
