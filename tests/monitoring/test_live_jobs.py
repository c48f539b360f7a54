"""`status --watch` and `--metrics` on real jobs. The oracle is what the test's own client has done."""

import json
import os
import pty
import re
import select
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from heteps import Client, HetepsError
from heteps.config.address import Address
from heteps.monitoring.exporter import MOST_READERS, Exporter
from heteps.monitoring.verdict import speedup_text
from tests.support.commands import DEADLINE, TRAIN, Command, Commands, until
from tests.support.threaded_jobs import job

MODEL = {"w": np.ones(1000, "float32")}
Samples = dict[tuple[str, ...], float]


def page(address: Address) -> str:
    with closing(HTTPConnection(*address, timeout=DEADLINE)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


def scrape(address: Address) -> Samples:
    families = text_string_to_metric_families(page(address))
    return {(s.name, *(v for _, v in sorted(s.labels.items()))): s.value for f in families for s in f.samples}


def scrape_until(address: Address, holds: Callable[[Samples], object]) -> Samples:
    return until(lambda: found if holds(found := scrape(address)) else None, lambda: page(address))


def metrics_of(command: Command) -> Address:
    return Address.parse(command.expect(r"Metrics at http://(\S+)/metrics")[1])


def test_the_metrics_and_the_watch_follow_a_job_to_its_end(commands: Commands, compiled: None) -> None:
    server = commands.heteps("server", "--listen", ":0", "--metrics", "0", "--report", "run.json")
    watch, port = commands.heteps("status", server.address, "--watch", "--json"), metrics_of(server)
    assert port.host == "127.0.0.1"
    watch.expect('"starting"')
    with Client(server.address) as client:
        client.declare(MODEL, batch_size=10)
        for _ in client.batches(300):
            client.push(MODEL)
        found = scrape_until(
            port, lambda found: found.get(("heteps_server_received_bytes_total", "server-0"), 0) >= 30 * 4000
        )
        assert found["heteps_job_state", "running"] == found["heteps_worker_up", "worker-0"] == 1
        assert found["heteps_worker_examples_total", "worker-0"] == found["heteps_epoch_examples",] == 300
        assert found["heteps_worker_pushes_total", "worker-0"] == 30
        assert found["heteps_server_received_bytes_total", "server-0"] == pytest.approx(31 * 4000, rel=0.05)
        assert not any(secret in page(port) for secret in (server.address, socket.gethostname() + '"'))
        watch.expect('"running"')
    assert (watch.wait(), watch.err) == (0, "")
    last = json.loads(watch.out.splitlines()[-1])
    assert (last["state"], last["workers"][0]["examples"]) == ("finished", 300)

    assert server.wait() == 0
    speedup = json.loads((commands.folder / "run.json").read_text())["speedup"]
    assert f"{speedup_text(speedup)} times as fast as its only worker" in server.out.splitlines()[-1]

    report = commands.heteps("report", "run.json")
    assert (report.wait(), report.out) == (0, "Wrote run.html\n")
    assert "worker-0" in (commands.folder / "run.html").read_text()


def test_a_terminal_shows_the_sentence_first_and_redraws(commands: Commands, compiled: None) -> None:
    run = commands.heteps("run", "--metrics", "0", TRAIN, "9999", "import time; time.sleep(0.05)")
    port = metrics_of(run)
    scrape_until(port, lambda found: ("heteps_bottleneck", "compute") in found)
    ours, theirs = pty.openpty()
    screen = {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    watch, shown = commands.heteps("status", run.address, "--watch", stdout=theirs, env=screen), bytearray()
    os.close(theirs)

    def redrawn() -> bool:
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 1 << 16))
        return shown.count(b"worker-0") > 1 and b"\x1b[1A" in shown

    try:
        until(redrawn, lambda: f"{watch} {shown!r}")
        watch.process.send_signal(signal.SIGINT)
        assert (watch.wait(), watch.err) == (130, "")
    finally:
        os.close(ours)
    text = re.sub(r"\x1b\[[0-9;?]*\w", "", shown.decode(errors="replace"))
    assert text.index("is the bottleneck") < text.index("server-0")
    assert re.search(r"^worker .* batch .* rate .* staleness .* input .* compute .* exchange", text, re.MULTILINE)


def test_a_run_closes_with_its_speedup_once(commands: Commands, compiled: None) -> None:
    run = commands.heteps("run", "--workers", "2", "--report", "run.json", TRAIN, "3", "import time; time.sleep(0.01)")
    assert run.wait() == 0
    speedup = json.loads((commands.folder / "run.json").read_text())["speedup"]
    assert f"{speedup_text(speedup)} times as fast as its fastest worker alone" in run.out.splitlines()[-2]
    assert run.output.count("times as fast") == run.output.count("share a machine's cores") == 1


def test_a_wrong_metrics_address_is_refused_by_name() -> None:
    with pytest.raises(HetepsError, match="--metrics: 'soon' is not an address"):
        Exporter("soon")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(HetepsError, match=r"in use\. Give --metrics"):
        Exporter(str(taken.getsockname()[1]))


def test_idle_readers_are_bounded_and_the_port_recovers() -> None:
    said: list[str] = []
    with job() as running, Exporter("0").serving(running.first.status, said.append):
        port = Address.parse(said[0].split("/")[2])
        with ExitStack() as stack:
            idle = [stack.enter_context(socket.create_connection(port)) for _ in range(MOST_READERS + 1)]
            (closed,) = select.select(idle, [], [], DEADLINE)[0]
            assert closed.recv(1) == b""

        def answer() -> Samples | None:
            with suppress(OSError):
                return scrape(port)
            return None

        assert until(answer)["heteps_job_state", "starting"] == 1
    with pytest.raises(ConnectionRefusedError):
        scrape(port)
