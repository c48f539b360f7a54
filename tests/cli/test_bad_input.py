"""The command line meets bad input with one clear message."""

import signal
import sys
from pathlib import Path

import pytest

from heteps.cli import admin
from heteps.cli.main import main
from heteps.config.cluster import parse
from heteps.config.deadlines import Deadlines
from heteps.config.job import JobConfig
from heteps.servers.server import Server
from tests.support.threaded_jobs import ANY_PORT

FILES = {
    "script.py": "",
    "key.yaml": "servers: {a: {memroy: 1Gi}}",
    "unit.yaml": "servers: {a: {memory: 512m}}",
    "twice.yaml": "servers:\n  a: {}\n  a: {}",
    "indented.yaml": "servers:\n  a: {}\n  workers:\n    replicas: 3",
    "token.yaml": "servers: {a: {}}\nworkers: {b: {env: {HETEPS_TOKEN: own}}}",
    "gpu.yaml": "servers: {a: {}}\nworkers: {b: {gpu: 999}}",
}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run absent.py", "There is no script absent.py"),
        ("run --cluster absent.yaml script.py", "Cannot read the cluster file"),
        ("run --cluster key.yaml script.py", "Did you mean 'memory'"),
        ("run --cluster unit.yaml script.py", "512m"),
        ("run --cluster twice.yaml script.py", "duplicate 'a'"),
        ("run --cluster indented.yaml script.py", "'workers' is indented under 'servers'"),
        ("run --cluster token.yaml script.py", "a job has one token"),
        ("run --cluster gpu.yaml script.py", "device"),
        ("run --cluster gpu.yaml --workers 2 script.py", "Leave out --servers and --workers"),
        ("run --report absent/run.json script.py", "Cannot write the report"),
        ("run --report script.py/run.json script.py", "Cannot write the report"),
        ("run --report script.py script.py", "would overwrite"),
        ("run --timeout nan script.py", "number of seconds"),
        ("run --workers 0 script.py", "--workers"),
        ("run --worker 2 script.py", "--workers"),
        ("server --listen nowhere", "is not an address"),
        ("server --listen :0 --memory 512m", "--memory"),
        ("server --listen :0 --bandwidth fast", "--bandwidth"),
        ("server --listen :0 --share 0", "--share"),
        ("server --listen :0 --device tpu", "There is no device 'tpu'"),
        ("server --join :0 --workers 2", "--workers is for the job's first server"),
        ("status 127.0.0.1:99999", "is not an address"),
    ],
)
def test_one_message(
    command: str, message: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capfd: pytest.CaptureFixture[str]
) -> None:
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["heteps", *command.split()])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    with pytest.raises(SystemExit) as stop:
        main()
    out, err = capfd.readouterr()
    assert stop.value.code and not out
    assert message in (err.splitlines()[-1] if stop.value.code == 2 else str(stop.value.code) + err)
    assert "\n" not in str(stop.value.code)


def test_a_clusters_name_stays_text_in_the_status(capsys: pytest.CaptureFixture[str]) -> None:
    cluster = parse({"name": "Zoë's 研究室\nlab: finished\x1b[2J\x9b\u202e", "servers": {"a": {}}}, "lab.yaml")
    with Server(ANY_PORT, 60, JobConfig(cluster, Deadlines(60))) as server:
        admin.status(str(server.address))
    assert capsys.readouterr().out.startswith(r"Zoë's 研究室\nlab: finished\x1b[2J\x9b\u202e: ")
