"""Jobs that go back to a checkpoint. Whatever is lost, and whenever, each example counts once at every shard."""

import errno

import numpy as np
import pytest

from heteps import HetepsError
from heteps.protocol.messages.commands import CheckpointWritten
from heteps.protocol.messages.members import Leave
from heteps.testing import Fault, SimulatedCluster
from heteps.testing.disk import Disk
from heteps.workers.exchange import Update
from tests.support.counting import assert_counted
from tests.support.scripted_jobs import WIDTH, ScriptedJob, cluster
from tests.support.simulated_jobs import count, regression

SHAPE = {"servers": {"s": {"replicas": 3, "share": 1}}, "workers": {"w": {"replicas": 3}}}
EXAMPLES, EPOCHS = 800, 3  # an epoch takes 3.4 s
PAIR = ("w-0", "w-1")


def restarted(victims, at, after=1.0):
    return [Fault("kill", victims, at=at), Fault("join", victims, at=at + after)]


def exact(faults, **settings):
    job = SimulatedCluster(SHAPE, faults=faults, **{"speed": 80, "jitter": 0.1, "delay": 0.002} | settings)
    result = count(job, examples=EXAMPLES, epochs=EPOCHS)
    assert_counted(result.weights["counts"], EPOCHS, 1e-3)
    assert all(result.fired.values()) and result.report["state"] == "finished"
    assert sum(worker["examples"] for worker in result.report["workers"]) == EXAMPLES * EPOCHS
    return result.report


def restarts(report):
    return any("start the script again" in event["text"] for event in report["events"])


@pytest.mark.parametrize("victims", ["s-0", "s-2", ["s-1", "s-2"], "s"], ids=str)
@pytest.mark.parametrize(("every", "restart"), [(5, False), (60, True)], ids=["in the epoch", "epochs ago"])
def test_a_lost_shard_is_trained_again_and_workers_restart_only_if_they_must(victims, every, restart):
    report = exact(restarted(victims, at=6.2), checkpoint_every=every)
    assert restarts(report) == restart
    assert report["checkpoints"]["rollbacks"] == 1 and report["checkpoints"]["undone_updates"] > 0


@pytest.mark.parametrize("optimizer", ["adam", "nadam"])
@pytest.mark.parametrize("every", [0.3, 60])
def test_one_worker_ends_with_the_weights_of_a_job_that_lost_nothing(optimizer, every):
    plain, disturbed = (
        SimulatedCluster(SHAPE | {"workers": {"w": {}}}, faults=faults, speed=200, checkpoint_every=every).train(
            *regression(), 200, optimizer, batch_size=16, epochs=3
        )
        for faults in ([], restarted("s-1", at=1.8))
    )
    assert disturbed.report["checkpoints"]["undone_updates"] > 0
    np.testing.assert_array_equal(disturbed.weights["w"], plain.weights["w"])


@pytest.mark.parametrize("victims", [["s-1", "s-2"], ["s-0", "s-1"], "s"], ids=str)
def test_copies_with_checkpoints_outlive_the_loss_of_a_majority(victims):
    report = exact(restarted(victims, at=5), copies=2, checkpoint_every=2)
    assert report["checkpoints"]["rollbacks"] == 1 and report["copies"] == 2
    assert report["seconds"] < 25


@pytest.mark.parametrize("apart", [0.5, 1.5, 2.1, 3])
def test_and_two_losses_in_quick_succession(apart):
    exact([*restarted("s-1", 5, after=4), *restarted("s-2", 5 + apart, after=4)], copies=2, checkpoint_every=2)


def test_a_server_that_is_only_cut_off_takes_nothing_by_force():
    faults = [Fault("partition", ["s-0", "w-0"], at=3, seconds=12)]
    assert exact(faults, copies=2, checkpoint_every=2, speed=40)["checkpoints"]["rollbacks"] == 0


def epochs(worker, number=2):
    for _ in range(number):
        yield from worker.epoch(WIDTH)


def trained(worker):
    yield from worker.declare()
    yield from epochs(worker)
    return (yield from worker.counts())


def start(script, servers=3, earlier=None, **settings):
    shape = cluster(w={"replicas": 2})
    shape = shape.model_copy(update={"servers": {"s": shape.servers["s"].model_copy(update={"replicas": servers})}})
    job = ScriptedJob(shape, **{"folder": "memory", "every": 600} | settings)
    if earlier:
        job.members._disk = earlier.members._disk
    return job.start_servers(), [job.worker(name, script) for name in PAIR]


def lose(job, name):
    job.servers[name].kill()
    job.server(name, delay=0.5)


@pytest.mark.parametrize(("servers", "victim"), [(3, "s-1"), (1, "s-0")])
@pytest.mark.parametrize("every", [0.5, 600], ids=["after a checkpoint", "before one"])
def test_a_server_lost_after_the_last_epoch_leaves_no_shard_behind(servers, victim, every):
    def script(worker):
        yield from trained(worker)
        if worker.protocol.is_chief:
            yield 1.0
            if job.servers[victim] is first:
                lose(job, victim)
            yield from worker.exchange.pull()
            pulled.append(worker.buffers.weights[0].copy())

    (job, _), pulled = start(script, servers, every=every), []
    first = job.servers[victim]
    report = job.run()
    assert report["state"] == "finished" and restarts(report) == (every == 600)
    np.testing.assert_array_equal(pulled, [np.full((3, WIDTH), 2)])


@pytest.mark.parametrize(("servers", "victim"), [(3, "s-1"), (1, "s-0")])
def test_pushes_with_no_lease_are_made_again_too(servers, victim):
    def script(worker):
        yield from worker.declare()
        yield 0.5
        worker.buffers.gradients[0][:] = 1
        for _ in range(5):
            yield from worker.exchange.apply(Update(1.0, 8))
        yield 0.05
        if job.servers[victim] is first:
            lose(job, victim)
        return (yield from worker.counts())

    job, workers = start(script, servers)
    first = job.servers[victim]
    assert restarts(job.run())
    np.testing.assert_array_equal(workers[0].result, 10)


def test_a_server_lost_before_any_checkpoint_starts_the_job_again():
    def on_request(server, request):
        if job.servers["s-1"] is first and job.coordinator.job.model >= 0 and not job.coordinator.job.declaring:
            lose(job, "s-1")

    job, workers = start(trained)
    first, job.on_request = job.servers["s-1"], on_request
    assert any("to its start" in event["text"] for event in job.run()["events"])
    np.testing.assert_array_equal(workers[0].result, 2)


def test_a_server_lost_once_the_workers_have_left_still_gives_a_whole_last_checkpoint():
    def on_request(server, request):
        if isinstance(request.message, Leave) and job.servers["s-1"] is first:
            lose(job, "s-1")

    job, _ = start(trained)
    first, job.on_request = job.servers["s-1"], on_request
    assert job.run()["state"] == "finished"
    np.testing.assert_array_equal(np.frombuffer(job.members._disk.last.arrays[0], np.float32), 2)


@pytest.mark.parametrize(("failures", "state"), [(2, "finished"), (99, "failed")])
def test_a_last_checkpoint_that_keeps_failing_is_an_error(failures, state, monkeypatch):
    def begin(disk, *arguments):
        if disk.written and (left.pop() if left else False):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(disk, *arguments)

    real, left = Disk.begin, [True] * failures
    monkeypatch.setattr(Disk, "begin", begin)
    report = start(trained)[0].run()
    assert report["state"] == state
    assert state == "finished" or "the last checkpoint could not be written. memory: No space" in report["error"]


def with_the_folders_holder_paused(seconds):
    """The leader stands still from shortly before the end, with the folder's lock."""
    faults = [Fault("pause", "s-0", at=9, seconds=seconds)]
    job = SimulatedCluster(SHAPE, faults=faults, speed=80, copies=2, checkpoint_every=60, timeout=60)
    return count(job, examples=EXAMPLES, epochs=EPOCHS)


def test_the_last_checkpoint_waits_for_a_former_leader_to_give_up_the_folder():
    report = with_the_folders_holder_paused(30).report
    assert any("s-0 still keeps its checkpoints" in event["text"] for event in report["events"])
    assert report["state"] == "finished" and report["checkpoints"]["error"] is None and report["seconds"] < 45


def test_but_only_until_the_timeout():
    with pytest.raises(HetepsError, match=r"the last checkpoint could not be written\. s-0 still keeps"):
        with_the_folders_holder_paused(None)


@pytest.mark.parametrize("copies", [1, 2])
def test_a_first_server_that_restarts_just_after_the_end_leaves_the_job_finished(copies):
    def on_request(server, request):
        if isinstance(request.message, CheckpointWritten) and not any(worker.process.alive for worker in workers):
            job.on_request = lambda *_: None
            job.at(0.0, restart)

    def restart():
        if job.coordinator.job.ended is None:
            return job.at(0.001, restart)
        ended.append(job.status())
        for server in job.servers.values():
            server.kill()
        job.server("s-0", delay=1)

    (job, workers), ended = start(trained, copies=copies), []
    job.on_request = on_request
    job.at(0.0, lambda: job.loop.after(0.0, job.worker, "idle", None, 1e9))  # keeps the harness running meanwhile
    job.at(20.0, lambda: job.workers[-1].kill())
    report = job.run()
    assert report["state"] == "finished"
    assert (report["workers"], report["epochs"]) == (ended[0]["workers"], ended[0]["epochs"])


def two_models(first_epochs=2, second_epochs=2):
    def script(worker):
        found = []
        for initial, number in ((0.0, first_epochs), (10.0, second_epochs)):
            yield from worker.declare(initial)
            yield from epochs(worker, number)
            found += set((yield from worker.counts()).flat)
        return found

    return script


@pytest.mark.parametrize(("more", "trained_again"), [((2, 2), 0), ((2, 3), 1), ((3, 2), 3), ((3, 4), 5)], ids=str)
def test_a_resumed_script_has_its_earlier_model_and_may_train_either_for_longer(more, trained_again):
    first, _ = start(two_models())
    first.run()
    second, workers = start(two_models(*more), earlier=first)
    assert second.run()["state"] == "finished"
    assert [worker.result for worker in workers] == [[more[0], 10 + more[1]]] * 2
    assert sum(batch.size for worker in workers for batch in worker.batches) == trained_again * WIDTH


def test_fewer_epochs_are_another_script_and_the_checkpoint_stays():
    first, _ = start(two_models())
    first.run()
    last = first.members._disk.last
    assert "is of another model or script" in start(two_models(1, 2), earlier=first)[0].run()["error"]
    assert first.members._disk.last is last


@pytest.mark.parametrize("folder", ["memory", None])
def test_a_late_worker_gets_the_earlier_model_or_says_that_it_cannot(folder, recwarn):
    def script(worker):
        found = yield from two_models()(worker)
        yield 2.0
        return found

    job, _ = start(script, folder=folder)
    late = job.worker("w-2", script, delay=1.8)
    job.run()
    assert late.result == [2 if folder else 0, 12]
    assert ["w-2 replays a model" in str(each.message) for each in recwarn] == ([] if folder else [True])


def test_without_checkpoints_a_lost_majority_still_ends_the_job():
    with pytest.raises(HetepsError, match="30 s"):
        exact(restarted(["s-1", "s-2"], at=5), copies=2, timeout=30)
