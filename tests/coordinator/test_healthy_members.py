"""Slow links, long queues, slow backups and a suspended job lose nobody, and waste no upload."""

import numpy as np
import pytest

from heteps.protocol.messages.shards import Push
from heteps.servers.shard import replication
from heteps.testing import Fault, SimulatedCluster, network
from tests.support.counting import assert_counted, marks
from tests.support.simulated_jobs import BATCH, count


def shape(servers, workers):
    return {"servers": {"s": {"replicas": servers, "share": 1}}, "workers": {"w": {"replicas": workers}}}


def train(job, megabytes, batches):
    examples = batches * BATCH
    weights = {"counts": np.zeros((round(megabytes * 1e6 / 4 / examples), examples))}
    result = job.train(marks, weights, examples, learning_rate=BATCH, batch_size=BATCH, correction="none")
    assert_counted(result.weights["counts"], 1, 1e-3)
    return result


def texts(result):
    return [event["text"] for event in result.report["events"]]


@pytest.fixture
def uploads(monkeypatch):
    """For each push whose bytes have set out: its worker, its sequence number and its server."""
    seen, transmit = [], network.Call._transmit

    def note(call, sender, receiver, parts, *, reply):
        if not reply and isinstance(call._message, Push):
            seen.append((sender.name, call._message.sequence, receiver.name))
        transmit(call, sender, receiver, parts, reply=reply)

    monkeypatch.setattr(network.Call, "_transmit", note)
    return seen


def each_once(uploads):
    return len(set(uploads)) == len(uploads) > 0


# A queue that fills within a few round trips, until a message waits up to 2 s each way.
QUEUE = [Fault("delay", at=3 + step, by=by) for step, by in enumerate((0.1, 0.11, 0.2, 0.4, 0.41, 0.78))]


@pytest.mark.parametrize("seed", range(3))
def test_behind_a_long_queue_nobody_is_lost_or_deposed(seed):
    result = count(SimulatedCluster(shape(3, 3), seed=seed, copies=2, speed=80, faults=QUEUE), examples=1600, epochs=1)
    assert_counted(result.weights["counts"], 1, 1e-3)
    assert texts(result) == [] and result.seconds > 60


@pytest.mark.parametrize("kind", ["kill", "pause"])
@pytest.mark.parametrize("victim", ["w-1", "s-1"])
def test_and_a_real_death_is_still_seen_within_10_s(victim, kind):
    job = SimulatedCluster(shape(3, 3), copies=2, speed=80, faults=[*QUEUE, Fault(kind, victim, at=30)])
    first, *_ = count(job, examples=1600, epochs=1).report["events"]
    assert first["text"].startswith(f"{victim} has ") and 30 < first["seconds"] < 40 + 2  # its last message is late too


@pytest.mark.parametrize("seed", range(3))
def test_and_a_backup_whose_link_times_out_once_is_tried_again(seed):
    stall = Fault("partition", "s-1", peer="s-2", at=30, seconds=16)
    job = SimulatedCluster(shape(3, 3), seed=seed, copies=2, speed=80, faults=[*QUEUE, stall])
    result = count(job, examples=1600, epochs=1)
    assert_counted(result.weights["counts"], 1, 1e-3)
    assert texts(result) == [] and result.fired[stall]


@pytest.mark.parametrize(("kind", "options", "seconds"), [("partition", {}, 9), ("drop", {"op": "copy"}, 6)])
def test_a_backup_that_its_primary_cannot_reach_is_lost(kind, options, seconds):
    cut = Fault(kind, "s-1", peer="s-2", at=3, seconds=12, **options)
    result = count(SimulatedCluster(shape(3, 3), copies=2, speed=80, faults=[cut]), examples=1600, epochs=1)
    assert_counted(result.weights["counts"], 1, 1e-3)
    first, *_ = result.report["events"]
    assert "cannot be reached by the server whose copy it holds" in first["text"]
    assert seconds <= first["seconds"] - 3 < seconds + 1


@pytest.mark.parametrize("seed", range(10))
def test_and_a_coordinator_that_stops_there_is_replaced_once(seed):
    job = SimulatedCluster(shape(3, 3), seed=seed, copies=2, speed=80, faults=[*QUEUE, Fault("pause", "s-0", at=30)])
    events = count(job, examples=1600, epochs=1).report["events"]
    (elected,) = [event["seconds"] for event in events if "now coordinates" in event["text"]]
    assert elected < 60  # 8 s of silence, and then some round trips of up to 4 s


@pytest.mark.parametrize("seed", range(3))
def test_a_coordinator_that_answers_last_is_found_again_when_its_links_break(seed):
    resets = Fault("drop", "s-0", op=["follow", "orders", "locate"], at=3, seconds=0.6)
    job = SimulatedCluster(shape(3, 3), seed=seed, copies=2, speed=80, faults=[Fault("delay", "s-0", by=0.2), resets])
    result = count(job, examples=1600, epochs=1)
    assert texts(result) == [] and result.fired[resets]


@pytest.mark.parametrize("seconds", [2, 3, 3.25, 4.5, 7.75])
def test_no_push_is_resent_to_a_paused_server_whose_backups_have_taken_over(seconds, uploads):
    """The second pause delays the election, so that it ends while a worker is probing the first server."""
    faults = [Fault("pause", "s-0", at=3), Fault("pause", "s-2", at=4, seconds=seconds)]
    result = count(SimulatedCluster(shape(3, 3), copies=2, speed=80, faults=faults), examples=1600, epochs=1)
    assert_counted(result.weights["counts"], 1, 1e-3)
    assert texts(result)[1].startswith("s-0 has stopped answering")
    assert each_once([upload for upload in uploads if upload[-1] == "s-0"])


def test_many_senders_to_one_thin_link_upload_each_push_once(uploads):
    result = train(SimulatedCluster(shape(1, 32), bandwidth={"s": "20Mbit"}), megabytes=2, batches=64)
    assert texts(result) == [] and each_once(uploads)


def test_a_slow_backup_slows_its_workers_and_the_log_stays_short(uploads, monkeypatch):
    longest, add = [0], replication.ReplicationLog._add

    def note(log, *arguments):
        add(log, *arguments)
        longest[0] = max(longest[0], sum(bool(entry.request.buffers) for entry in log.entries))

    monkeypatch.setattr(replication.ReplicationLog, "_add", note)
    monkeypatch.setattr(replication, "FULL_LOG_BYTES", 1)
    slow = Fault("delay", "s-1", op="copy", by=1.2)
    result = train(SimulatedCluster(shape(3, 16), copies=2, silence=3, faults=[slow]), megabytes=0.2, batches=96)
    assert texts(result) == [] and longest[0] == replication.FULL_LOG_WRITES
    assert each_once(uploads)


def test_replication_is_pipelined():
    """Entry by entry, a round trip between the servers would allow 10 pushes a second."""
    job = SimulatedCluster(shape(3, 8), copies=2, delay={"s": 0.05, "w": 0.0})
    result = train(job, megabytes=0.1, batches=200)
    assert 200 / result.report["epochs"][0]["seconds"] > 20


def test_a_push_that_is_held_for_a_checkpoint_is_not_uploaded_again(uploads):
    job = SimulatedCluster(shape(2, 4), bandwidth={"s": "100Mbit"}, checkpoint_every=2, jitter=0.5, speed=40)
    result = train(job, megabytes=4, batches=60)
    assert result.report["checkpoints"]["written"] > 4 and texts(result) == []
    assert each_once(uploads)


@pytest.mark.parametrize("at", [4.0, 4.7, 5.4])
def test_a_drain_wastes_no_upload(at, uploads):
    job = SimulatedCluster(shape(2, 6), bandwidth={"s": "100Mbit"}, faults=[Fault("drain", "s-1", at=at)])
    result = train(job, megabytes=5, batches=48)
    assert any("were held" in text for text in texts(result)) and each_once(uploads)


@pytest.mark.parametrize("copies", [1, 2])
def test_a_job_that_is_suspended_for_longer_than_its_timeout_goes_on(copies):
    everyone = Fault("pause", ["s", "w"], at=2, seconds=100)
    result = count(SimulatedCluster(shape(3, 3), copies=copies, speed=80, timeout=5, faults=[everyone]), examples=800)
    assert_counted(result.weights["counts"], 2, 1e-3)
    assert texts(result) == [] and result.fired[everyone] == 6
