"""The launchers give all workers of a job the same seeds, unless the user has set others."""

import json
import os
import signal

import psutil
import pytest

from tests.support.commands import until

DRAWS = """
import json, os, random, signal, sys
assert "numpy" not in sys.modules
import numpy as np
if "own" in sys.argv:
    np.random.seed(5)
import heteps
with heteps.Client() as client:
    drawn = {"hash": hash("word"), "python": random.random(), "numpy": np.random.rand()}
    with open("drawn", "a") as file:
        print(json.dumps(drawn), file=file)
    assert "tensorflow" not in sys.modules
    client.declare({"w": np.zeros(4)})
    with open("batches", "a") as file:
        print(np.random.rand(), file=file)
    if client.rank == 1 and "fault" in sys.argv and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    while "fault" in sys.argv and len(open("batches").readlines()) < 3:
        client.push({"w": np.ones(4)})
"""


def drawn(commands):
    """What the workers have drawn since the last call."""
    path = commands.folder / "drawn"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    path.unlink()
    return lines


def run(commands, *arguments, flags=(), **env):
    commands.heteps("run", "--workers=2", *flags, commands.write("train.py", DRAWS), *arguments, env=env).succeed()
    return drawn(commands)


def differing(one, other):
    return [key for key in one if one[key] != other[key]]


@pytest.fixture(autouse=True)
def no_hash_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


@pytest.mark.long
def test_a_job_keeps_its_seeds_through_restarts_and_resumes(commands):
    first, *others = run(commands, "fault", flags=["--checkpoint-dir=saved"])
    assert others == [first, first]
    assert len(set((commands.folder / "batches").read_text().split())) == 3
    assert run(commands, flags=["--checkpoint-dir=saved"])[0] == first
    assert differing(first, run(commands)[0]) == ["hash", "python", "numpy"]


@pytest.mark.long
def test_the_users_seeds_win(commands):
    code = (
        "import json, random, numpy as np; random.seed(7); np.random.seed(5)\n"
        "print(json.dumps({'hash': hash('word'), 'python': random.random(), 'numpy': np.random.rand()}))"
    )
    (plain := commands.python("-c", code, env={"PYTHONHASHSEED": "3"})).succeed()
    assert run(commands, "own", HETEPS_SEED="7", PYTHONHASHSEED="3") == [json.loads(plain.out)] * 2
    assert len(set((commands.folder / "batches").read_text().split())) == 1
    assert differing(*run(commands, HETEPS_SEED="random")) == ["hash", "python", "numpy"]


def test_a_seed_that_is_no_number_is_refused(commands):
    command = commands.heteps("run", commands.write("train.py", DRAWS), env={"HETEPS_SEED": "lucky"})
    assert command.wait() == 1
    assert command.err.count("HETEPS_SEED must be a whole number") == 1


@pytest.mark.long
def test_heteps_node_asks_the_job_for_its_seed(commands):
    server = commands.heteps("server", "--listen=127.0.0.1:0", "--workers=2", "--linger=0")
    script, job = commands.write("train.py", DRAWS), {"HETEPS_ADDRESS": server.address}
    names = ({"HETEPS_NAME": f"worker-{rank}"} for rank in range(2))
    for worker in [commands.heteps("node", "--workers=2", script, env=job | name) for name in names]:
        worker.succeed()
    assert differing(*drawn(commands)) == []


@pytest.mark.long
def test_a_worker_that_has_started_itself_again_and_is_stopped_dies_with_the_launcher(commands):
    script = (
        "import os, signal, sys\n"
        "if not os.path.exists('again'):\n"
        "    open('again', 'w').close()\n"
        "    os.execv(sys.executable, sys.orig_argv)\n"
        "print('pid', os.getpid(), 'stops')\n"
        "os.kill(os.getpid(), signal.SIGSTOP)\n"
        "signal.pause()\n"
    )
    launcher = commands.heteps("run", "--workers=1", commands.write("train.py", script))
    worker = psutil.Process(int(launcher.expect(r"pid (\d+) stops")[1]))
    until(lambda: worker.status() == psutil.STATUS_STOPPED)
    os.kill(launcher.process.pid, signal.SIGKILL)
    until(lambda: not commands.running(), lambda: f"Still running: {commands.running()}")
