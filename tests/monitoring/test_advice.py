"""What the diagnosis and the verdict say of statuses that are built by hand."""

import pytest

from heteps.coordinator.reporting.bottleneck import diagnose
from heteps.monitoring.html import page
from heteps.monitoring.text import status_lines
from heteps.monitoring.verdict import speedup_text, verdict
from heteps.protocol.status import PHASES, ServerStatus, Status, TableStatus, Traffic, WorkerStatus

MODES = ("async", "bounded", "sync")
FULL_LINK = {"bandwidth": 1e9, "traffic": Traffic(1e8, 1e8)}
BUSY = {"load": 0.9, "queue": 2.0}


def job(*shares, workers=3, host=None, devices=None, link="socket", server=None, silent=(), **fields):
    """`shares` are those of the first workers, and the last stands for the rest. What they leave is compute."""
    members = []
    for index in range(workers):
        time = dict.fromkeys(PHASES, 0.0) | (shares[min(index, len(shares) - 1)] if shares else {})
        time["compute"] = 1 - sum(time.values())
        counts = {"examples": 320, "pushes": 10, "staleness_mean": 0, "staleness_max": 0, "rate": 100 + index}
        place = {"host": host or f"host-{index}", "devices": devices, "links": {"server-0": link}}
        members.append(WorkerStatus(name=f"worker-{index}", state="joined", time=time, **counts, **place))
    servers = [ServerStatus(name="server-0", bytes=4, **{"traffic": Traffic(1, 1), "load": 0.1} | (server or {}))]
    fields = {"speedup": 2.5, "state": "running"} | fields
    status = Status(name="job", seconds=60, servers=servers, workers=members, epochs=[], **fields)
    status.bottleneck = diagnose(status, silent)
    return status


def advice(status):
    return status.bottleneck.text.rpartition("): ")[2]


def test_more_workers_are_advised_where_they_help():
    assert advice(job({"exchange": 0.1})).startswith("add workers on other machines")
    assert advice(job(host="one", devices={"nvidia": ["0"]})).startswith("add workers,")
    assert advice(job(link="shm", server=FULL_LINK)).startswith("add workers")
    assert advice(job(workers=7, mode="local")).startswith("add workers")
    assert advice(job(workers=8, mode="async")).startswith("add workers")


@pytest.mark.parametrize(
    ("status", "instead"),
    [
        (job({"exchange": 0.4}), 'use mode="local"'),
        (job({"waiting": 0.4}), "make epochs longer"),
        (job({"exchange": 0.12, "waiting": 0.15}, mode="bounded"), "raise max_staleness"),
        (job({"exchange": 0.2, "other": 0.35}), 'use mode="local"'),
        (job({"exchange": 0.1}, server=BUSY), "add servers"),
        (job({"exchange": 0.1}, server=FULL_LINK), "add servers"),
        (job({"exchange": 0.2}, speedup=0.9), 'use mode="local"'),
        (job(speedup=0.6), "keep the fastest worker"),
        (job(host="one"), "use more machines"),
        (job(workers=8, mode="local"), "use faster workers"),
    ],
)
def test_more_workers_are_not_advised_where_they_would_not_help(status, instead):
    assert status.bottleneck.kind == "compute"
    assert advice(status).startswith(instead)
    assert "add workers" not in status.bottleneck.text + verdict(status).text


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("network", [{}, {"link": "grpc"}, {"server": FULL_LINK}])
def test_local_mode_is_the_first_remedy_for_the_network(mode, network):
    assert advice(job({"exchange": 0.9}, mode=mode, **network)).startswith('use mode="local", ')


def test_local_mode_is_the_first_remedy_for_a_straggler_s_link():
    status = job({"exchange": 0.9}, {"waiting": 0.9}, mode="sync")
    assert (status.bottleneck.kind, advice(status).split(",")[0]) == ("straggler", 'use mode="local"')


@pytest.mark.parametrize("reason", [{"tables": [TableStatus("ids", 1, 4)]}, {"link": "shm"}])
@pytest.mark.parametrize("shares", [[{"exchange": 0.9}], [{"exchange": 0.9}, {"waiting": 0.9}]])
def test_local_mode_is_not_advised_with_tables_or_shared_memory(reason, shares):
    status = job(*shares, mode="sync", speedup=0.2, **reason)
    assert "local" not in status.bottleneck.text + verdict(status).text


@pytest.mark.parametrize(
    "shares", [[{"exchange": 0.9}], [{"waiting": 0.9}], [{}, {"waiting": 0.9}], [{"exchange": 0.4}]]
)
@pytest.mark.parametrize("setup", [{}, {"link": "grpc"}, {"link": "shm"}, {"server": FULL_LINK}, {"server": BUSY}])
def test_local_mode_has_remedies_of_its_own(shares, setup):
    status = job(*shares, mode="local", speedup=0.5, **setup)
    said = status.bottleneck.text + verdict(status).text
    assert "make epochs longer" in advice(status)
    assert not any(word in said for word in ("batch", "COMPRESSION", "mode=", "max_staleness", "gradients"))


def test_in_local_mode_a_queue_does_not_blame_the_server():
    status = job({"exchange": 0.6}, mode="local", server={"queue": 2.0})
    assert (status.bottleneck.kind, advice(status)) == ("link", "make epochs longer, or use a faster network.")


@pytest.mark.parametrize(
    ("status", "kind", "remedy"),
    [
        (job({"exchange": 0.9}, speedup=0.19), "link", 'use mode="local"'),
        (job({"exchange": 0.9}, speedup=0.19, server=BUSY), "server", "add servers or cores"),
        (job({"waiting": 0.9}, speedup=0.19), "waiting", "make epochs longer"),
        (job({"other": 0.7, "exchange": 0.28}, speedup=0.19), "other", 'use mode="local"'),
        (job({"input": 0.9}, {"exchange": 0.95}, {"input": 0.9}, speedup=0.19), "input", 'use mode="local"'),
        (job(speedup=0.19, silent=["server-0"]), "silence", "check server-0"),
    ],
)
def test_below_1_is_a_warning_with_what_would_help(status, kind, remedy):
    assert status.bottleneck.kind == kind
    assert verdict(status) == (
        "Warning: the job runs only 0.19 times as fast as its fastest worker alone. "
        f"To go faster, {remedy}, or train on that worker alone.",
        True,
    )


@pytest.mark.parametrize(
    ("speedup", "shown"), [(0.0042, "0.0042"), (0.96, "0.96"), (0.995, "0.99"), (0.9951, "1.0"), (12.34, "12.3")]
)
def test_the_warning_goes_by_the_figure_as_it_is_shown(speedup, shown):
    assert speedup_text(speedup) == shown
    assert verdict(job(speedup=speedup)).warns == (float(shown) < 1)


def test_an_only_worker_is_warned_only_of_a_large_loss():
    usual, slow = (verdict(job({"exchange": 1 - speedup}, workers=1, speedup=speedup)) for speedup in (0.93, 0.3))
    assert (usual.warns, slow.warns) == (False, True)
    assert "0.93 times as fast as its only worker" in usual.text


def test_workers_that_share_cores_are_said_to_flatter_the_figure():
    assert "share a machine's cores" in verdict(job(host="one")).text
    for apart in (job(state="finished"), job(host="one", devices={"nvidia": ["0"]}, state="finished")):
        assert verdict(apart).text == "The job ran 2.5 times as fast as its fastest worker alone."


def test_the_text_and_the_page_show_the_mode_its_reason_and_the_verdict():
    reason = "Training in local mode, since an exchange takes ten steps."
    status = job({"exchange": 0.9}, mode="local", mode_reason=reason, speedup=0.5)
    lines, drawn = status_lines(status), page.draw(status).decode()
    assert {reason, verdict(status).text} <= set(lines)
    assert reason in drawn and "local mode" in drawn.replace(reason, "")
    assert f'<p class="verdict warning">{verdict(status).text}</p>' in drawn
    assert "Mode: async" in status_lines(job())
    assert 'class="verdict warning"' not in page.draw(job()).decode()


def test_an_unknown_figure_is_not_shown():
    status = job(speedup=None)
    assert "times as fast" not in "\n".join(status_lines(status)) + page.draw(status).decode()
