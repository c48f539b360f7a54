"""`make mpi-check`: Open MPI's mpirun, on loopback and across three network namespaces."""

import json
import os
import shlex
import signal
from pathlib import Path

from checks import machines
from checks.trial import Trial, train_in_each_framework
from tests.support.commands import output_of
from tests.support.counting import EPOCHS

MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none"
FLAGS = "--cluster lab.yaml --report run.json"
TRAIN = f"train.py {EPOCHS}"


def resume(home: Path) -> None:
    """mpirun kills all tasks when one dies, so the first server's file may stay."""
    trial, epochs = Trial(home, "a killed worker ends the launch, and the next one resumes"), 4 * EPOCHS
    saving = "--checkpoint-dir saved --checkpoint-every 1"
    line = f"XDG_STATE_HOME=$PWD {MPIRUN} -np 5 heteps node {FLAGS} {saving} train.py {epochs}"
    trial.start(line)
    worker = trial.pid_in_training("new-1", 3)
    trial.expect("saved/checkpoint-*/manifest.json", 1)
    os.kill(worker, signal.SIGKILL)
    trial.wait(succeeds=False)
    for log in trial.folder.glob("*.pushes"):
        log.unlink()
    trial.start(line)
    trial.wait(last=True)
    trial.trained(3, epochs)
    report = json.loads((trial.folder / "run.json").read_text())
    trial.require(report["checkpoints"]["resumed_from"], "the job has started afresh")
    trial.passed()


def main() -> None:
    with machines.clean_machine() as home:
        print(output_of("mpirun", "--version").splitlines()[0])
        for title, tasks in {
            "heteps node": f"-np 5 heteps node {FLAGS} {TRAIN}",
            "heteps server : python train.py": f"-np 2 heteps server {FLAGS} : -np 3 python {TRAIN}",
        }.items():
            trial = Trial(home, title)
            trial.start(f"{MPIRUN} {tasks}")
            trial.wait()
            trial.lab()
            trial.passed()

        pair = [Trial(home, f"python train.py, job {number} of two at once") for number in (1, 2)]
        for trial in pair:
            trial.start(f"TMPDIR=$PWD {MPIRUN} -np 2 python {TRAIN}")
        for trial in pair:
            trial.wait()
        for trial in pair:
            trial.require([each["world_size"] for each in trial.trained(2)] == [2, 2], "the jobs have mixed")
            trial.passed()

        trial = Trial(home, "too few tasks are refused")
        log = trial.start(f"{MPIRUN} -np 2 heteps node {FLAGS} {TRAIN}")
        trial.wait(succeeds=False)
        trial.require("Open MPI has started 2 task(s)" in log.output, "the message is missing")
        trial.passed()

        resume(home)
        train_in_each_framework(home, f"{MPIRUN} -np 3")

        with machines.hosts(home, ["a", "b", "c"]) as on:
            cases = "".join(f'{host}) exec {shlex.join(inside)} sh -c "$*";; ' for host, inside in on.items())
            (agent := home / "on-host").write_text(f"#!/bin/sh\nhost=$1; shift\ncase $host in {cases}esac\n")
            agent.chmod(0o700)
            across = f"{MPIRUN} --mca plm_rsh_agent {agent} -H a:1,b:1,c:3 -np 5"
            told = "export HETEPS_ADDRESS=a:7070 HETEPS_TOKEN=$(openssl rand -hex 32); "
            told += f"XDG_STATE_HOME=/dev/null {across} -x XDG_STATE_HOME -x HETEPS_ADDRESS -x HETEPS_TOKEN"
            for title, line in {"three hosts that share a home": across, "three hosts, with an address": told}.items():
                trial = Trial(home, title)
                trial.start(f"{line} heteps node {FLAGS} {TRAIN}", on["a"])
                trial.wait()
                report = trial.lab()
                hosts = [each["host"] for each in report["servers"] + report["workers"]]
                trial.require(hosts == list("abccc"), f"the members ran on {hosts}")
                trial.passed()


if __name__ == "__main__":
    main()
