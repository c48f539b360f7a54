"""A program that starts one tiny job in the way of a benchmark: `python -m tests.benchmarks.small_jobs NAME`."""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import program
from benchmarks.prediction import jobs
from benchmarks.prediction.cases import CASES
from benchmarks.speed import heteps_job, machines, workloads
from tests.support import counting, forks, namespaces


def speed():
    """Two forked workers count on two servers, each behind a slow card."""
    forks.prepare(["tests.support.counting"], workloads.environment())
    Path("pace").write_text("0")
    task = partial(forks.call, "tests.support.counting.main", "1", "8", str(Path.cwd()))
    servers, workers = {"server": {"replicas": 2}}, {"worker": {"replicas": 2}}
    with machines.limited([400, 200]) as hosts, heteps_job.job(servers, workers, machines=hosts) as job:
        _, report = job.work(task, 1)
    counting.assert_counted(counting.final_counts(Path()), 1)
    assert [server["host"] for server in report["servers"]] == ["machine-1", "machine-2"]


def keras_speed():
    """Auto mode would choose local mode on so slow a card, and the benchmark is of async mode."""
    forks.prepare(["benchmarks.speed.keras_workers"], workloads.environment())
    work = replace(workloads.SMALL, epoch_steps=10)
    workers = heteps_job.equal_workers(2, work)
    with machines.limited([100]) as hosts, heteps_job.job({"server": {}}, workers, machines=hosts) as job:
        assert heteps_job.train(job, work, 0.5).report["mode"] == "async"


def prediction():
    """`run` itself refuses a job that has not applied every example."""
    for name in ("cards", "keras"):
        CASES[name] = replace(CASES[name], parameters=20_000, steps=3, warm_up=1)
    jobs.prepare(["cards", "keras"])
    for name in ("cards", "keras"):
        (cluster := Path("cluster.yaml").absolute()).write_text(json.dumps(CASES[name].cluster))
        assert jobs.run(name, cluster).examples_per_second > 0


if __name__ == "__main__":
    chosen = {"speed": speed, "keras_speed": keras_speed, "prediction": prediction}[sys.argv[1]]
    program.run(lambda: (namespaces.enter(), chosen()))
