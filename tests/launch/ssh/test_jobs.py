"""Whole jobs of `heteps run --hosts`."""

import json
import os
import shutil
import signal
import sys

import numpy as np
import pytest

from tests.schedulers.rendering import ODD
from tests.support import counting
from tests.support.commands import until

SAVING = """
import json, os, pathlib, sys, time
import heteps
from helper import GREETING
with heteps.Client() as client:
    client.declare({"w": [0.0] * 64})
    client.barrier()
    print("ready", client.rank, flush=True)
    if client.is_chief:
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
        seen = {"arguments": sys.argv[2:], "files": sorted(map(str, pathlib.Path().rglob("*.txt"))), "said": GREETING}
        pathlib.Path("out/new").mkdir(parents=True)
        pathlib.Path("out/new/seen.json").write_text(json.dumps(seen))
        pathlib.Path("large.bin").write_bytes(bytes(range(256)) * 5000)
        for name in ("edited.txt", "kept.txt"):
            pathlib.Path(name).write_text("the chief's")
    else:
        pathlib.Path("kept.txt").write_text("another worker's")
"""
LARGE = """
import heteps, numpy as np
with heteps.Client() as client:
    client.declare({"w": np.ones(10_000_000, np.float32)})
    client.push({"w": np.ones(10_000_000, np.float32)})
"""
# A Python whose input arrives at about 1 MB/s, and is kept in a file.
SLOW_PYTHON = """\
#!/bin/bash
exec {python} "$@" < <({python} -c '
import os, time
while data := os.read(0, 1 << 16):
    os.write(1, data), os.write(2, data), time.sleep(len(data) / 1e6)
' 2> {sent})
"""
TOKEN = "0123456789abcdef-a-secret"


def test_the_folder_goes_along_and_the_chiefs_files_come_back(lab, tmp_path):
    files = {"train.py": SAVING, "helper.py": "GREETING = 'hi'", ".gitignore": "secret*\n", "secret.txt": "no"}
    for name, text in (files | {"edited.txt": "old", "kept.txt": "old", "it's $(here).txt": ""}).items():
        (lab.project / name).write_text(text)
    arguments, go = [*ODD, os.fsdecode(b"\xff")], tmp_path / "go"
    flags = ("--hosts", "alpha,me@beta", "--output", "chief", "--log-dir", "logs", "--report", "run.json")
    job = lab.run(*flags, "train.py", str(go), *arguments, HETEPS_TOKEN=TOKEN)
    job.expect("ready 0")
    assert [each for each in lab.commands.running() if TOKEN in " ".join(each.cmdline())] == []
    (lab.project / "edited.txt").write_text("newer work")
    go.touch()
    job.succeed()

    seen = json.loads((lab.project / "out/new/seen.json").read_text())
    assert seen == {"arguments": arguments, "files": ["edited.txt", "it's $(here).txt", "kept.txt"], "said": "hi"}
    texts = [(lab.project / name).read_text() for name in ("edited.txt", "edited.from-alpha.txt", "kept.txt")]
    assert texts == ["newer work", "the chief's", "the chief's"]
    assert (lab.project / "large.bin").read_bytes() == bytes(range(256)) * 5000
    assert "ready 1" not in job.output and "ready 1" in (lab.project / "logs/beta-0.log").read_text()
    report = json.loads((lab.project / "run.json").read_text())
    places = {each["name"]: each["host"] for each in report["servers"] + report["workers"]}
    assert places == {"alpha-server-0": "alpha", "beta-server-0": "beta", "alpha-0": "alpha", "beta-0": "beta"}
    assert TOKEN not in (lab.hosts / "commands").read_text()
    assert lab.left_on_hosts() == []
    lab.commands.assert_nothing_left()


def test_every_problem_is_one_line_with_a_command_before_anything_starts(lab):
    (lab.project / "train.py").write_text("import sklearn\nopen('started', 'w')")
    (lab.project / "lab.yaml").write_text(
        "servers: {s: {hosts: [alpha, gamma], memory: 900Ti}}\nworkers: {w: {hosts: 'alpha, beta', gpu: 1}}"
    )
    (lab.hosts / "beta/refusal").write_text("me@beta: Permission denied (publickey).")
    (lab.hosts / "gamma/heteps").mkdir()
    (lab.hosts / "gamma/heteps/__init__.py").touch()
    (lab.hosts / "gamma/variables").write_text(f"PYTHONPATH={lab.hosts}/gamma")
    job = lab.run("--cluster", "lab.yaml", "train.py")
    assert job.wait() == 1
    head, memory, devices, other, key = job.err.splitlines()
    assert head == "heteps: Nothing has started, since the hosts have 4 problem(s):"
    assert memory.startswith("alpha has") and memory.endswith("ssh alpha 'free -h'")
    assert "ask for 1 nvidia device(s) in all, but it shows 0" in devices and devices.endswith("ssh alpha nvidia-smi")
    assert other.startswith("gamma has another heteps") and "heteps.launch.ssh.install gamma" in other
    assert key.startswith("beta accepts no key") and key.endswith("ssh-copy-id beta")
    assert lab.left_on_hosts() == []
    lab.commands.assert_nothing_left()


def start_counting(lab, tmp_path, *flags):
    """Returns when all workers are held in the second epoch."""
    shutil.copy(counting.SCRIPT, lab.project / "train.py")
    (tmp_path / "hold").write_text("2")
    (tmp_path / "pace").write_text("0.003")
    job = lab.run("--hosts", "alpha,beta", *flags, "train.py", "3", "16", str(tmp_path))
    job.until(lambda: len(list(tmp_path.glob("*.held"))) == 2, "held workers")
    return job


@pytest.mark.long
def test_a_job_outlives_the_host_of_its_first_server_and_chief(lab, tmp_path):
    job = start_counting(lab, tmp_path, "--checkpoint-dir", "saved", "--checkpoint-every", "1")
    job.until(lambda: list(lab.project.glob("saved/checkpoint-*")), "a checkpoint")
    (lab.hosts / "alpha/refusal").write_text("ssh: connect to host alpha port 22: No route to host")
    os.kill(int((lab.hosts / "alpha/pid").read_text()), signal.SIGKILL)
    job.expect("alpha-server-0 moves to beta")
    job.expect("The job resumes from checkpoint")
    (tmp_path / "hold").unlink()
    job.succeed()
    counting.assert_counted(np.load(tmp_path / "beta-0.counts.npy"), 3)
    lab.commands.assert_nothing_left()


@pytest.mark.long
def test_ctrl_c_brings_a_checkpoint_back_from_which_a_job_on_other_hosts_resumes(lab, tmp_path):
    job = start_counting(lab, tmp_path, "--checkpoint-dir", "saved")
    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130, job
    lab.commands.assert_nothing_left()
    (tmp_path / "hold").unlink()
    job = lab.run("--hosts", "gamma", "--checkpoint-dir", "saved", "-m", "train", "3", "16", str(tmp_path))
    job.succeed()
    assert "The job resumes from checkpoint" in job.err
    counting.assert_counted(counting.final_counts(tmp_path), 3)
    assert lab.left_on_hosts() == []


@pytest.mark.long
def test_a_launcher_that_falls_silent_leaves_nothing_running(lab, tmp_path):
    job = start_counting(lab, tmp_path, "--silence", "3")
    job.process.send_signal(signal.SIGSTOP)
    until(lambda: [each.pid for each in lab.commands.running()] == [job.process.pid], lambda: str(job))
    assert lab.left_on_hosts() == []


@pytest.mark.long
def test_ctrl_c_does_not_wait_for_a_checkpoint_that_is_on_its_way_to_a_host(lab, tmp_path):
    (lab.project / "train.py").write_text(LARGE)
    (python := tmp_path / "python").write_text(SLOW_PYTHON.format(python=sys.executable, sent=tmp_path / "sent"))
    python.chmod(0o700)
    lab.run("--hosts", "alpha", "--checkpoint-dir", "saved", "train.py").succeed()
    saved = sorted(lab.project.glob("saved/checkpoint-*"))
    job = lab.run("--hosts", "beta", "--python", str(python), "--checkpoint-dir", "saved", "train.py")
    job.until(lambda: list(lab.hosts.glob("beta/tmp/*/checkpoints/checkpoint-*")), "a part of the checkpoint")
    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130, job
    assert (tmp_path / "sent").stat().st_size < 20_000_000
    assert sorted(lab.project.glob("saved/checkpoint-*")) == saved and "come back" not in job.err
    assert lab.left_on_hosts() == []
    lab.commands.assert_nothing_left()
