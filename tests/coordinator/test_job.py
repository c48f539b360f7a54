"""The coordinator, the shards and the workers' protocol together, against exact counts."""

import itertools

import numpy as np
import pytest

from heteps.config.cluster import Cluster
from heteps.errors import HetepsError, JobEnded, JobFailed
from heteps.protocol.messages.base import Context
from heteps.protocol.messages.commands import PollCommand, Stop
from heteps.protocol.messages.members import Exited, Join, MemberInfo, Statistics
from heteps.workers.trainer import Trainer
from tests.support.scripted_jobs import (
    EXAMPLES,
    NAMES,
    SHARDS,
    TIMEOUT,
    UNEQUAL,
    WIDTH,
    CountingLearner,
    ScriptedJob,
    assert_exactly_once,
    cluster,
    start,
)

seeds = pytest.mark.parametrize("seed", range(8))


def train(examples=EXAMPLES, epochs=2):
    def script(worker):
        yield from worker.declare()
        history = []
        for _ in range(epochs):
            result = yield from worker.epoch(examples)
            history.append((result, (yield from worker.counts())))
        return history

    return script


def one_epoch(examples=EXAMPLES, width=WIDTH, pause=0.0, stop_after=None, **how):
    def script(worker):
        yield from worker.declare(width=width)
        worker.learner.stop_after = stop_after
        yield pause
        result = yield from worker.epoch(examples, **how)
        return [(result, (yield from worker.counts()))]

    return script


@seeds
def test_unequal_workers_apply_each_example_once_an_epoch(seed):
    job = start(train(epochs=3), seed)
    status = assert_exactly_once(job, job.workers[0])
    assert {w["name"]: w["batch_size"] for w in status["workers"]} == {"a-0": 10, "b-0": 9, "c-0": 5}
    assert len({tuple(worker.seeds) for worker in job.workers}) == 1
    assert len(set(job.workers[0].seeds)) == 3
    assert job.workers[0].exchange.clocks == [[3 * EXAMPLES]] * SHARDS  # each push weighs its examples
    assert not any(b.lone for worker in job.workers for b in worker.batches)


def test_a_fast_worker_takes_more():
    job = ScriptedJob(cluster(w={"replicas": 2, "batch_size": 2})).start_servers()
    fast, slow = job.worker("w-0", train()), job.worker("w-1", train(), seconds_per_example=0.05)
    assert_exactly_once(job, fast)
    assert fast.pushes > 3 * slow.pushes > 0


def test_a_lone_worker_gives_its_short_last_batch_a_full_step():
    job = ScriptedJob(cluster(w={})).start_servers()
    worker = job.worker("w-0", train(20, epochs=1))
    status = assert_exactly_once(job, worker, 20)
    assert [(b.start, b.stop) for b in worker.batches] == [(0, 8), (8, 16), (16, 20)]
    assert worker.exchange.clocks == [[3 * 8]] * SHARDS
    assert status["workers"][0]["staleness_max"] == 0


@seeds
def test_late_duplicates_of_requests_change_nothing(seed):
    job = start(train(), seed, duplicates=0.7)
    assert_exactly_once(job, job.workers[0])
    assert job.duplicated > 50


@pytest.mark.parametrize("examples", [1, 2])
def test_fewer_examples_than_workers(examples):
    job = start(train(examples))
    assert_exactly_once(job, job.workers[0], examples)


@pytest.mark.parametrize("victim", ["a-0", "c-0"])  # the chief, and another
@pytest.mark.parametrize("reached", [(), (0,), (1,), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("seed", range(3))
def test_a_replacement_completes_a_push_that_reached_only_some_shards(victim, reached, seed):
    job = start(train(), seed, duplicates=0.2, names=[name for name in NAMES if name != victim])
    dead = job.worker(victim, train(), cut_push=(1 + 2 * seed, reached))
    job.on_death = lambda worker: job.worker(victim, train(), delay=0.1 * seed)
    assert_exactly_once(job, job.workers[0])
    replacement = job.workers[-1]
    assert replacement is not dead
    assert replacement.position.rank == dead.position.rank
    assert replacement.session.client.incarnation != dead.session.client.incarnation
    assert all("replaced" in job.deliver(*part).text for part in dead.undelivered)
    assert sum(worker.protocol.is_chief for worker in job.workers if worker is not dead) == 1


@pytest.mark.parametrize("delay", [0.0, 0.05, 0.1, 0.15, 0.2, 0.3])
def test_the_rest_of_a_dead_workers_push_may_arrive_at_any_time(delay):
    job = start(train(), names=NAMES[:2])
    job.worker("c-0", train(), cut_push=(2, (1,)))

    def on_death(worker):
        job.worker("c-0", train())
        job.at(delay, job.deliver, *worker.undelivered[0])

    job.on_death = on_death
    assert_exactly_once(job, job.workers[0])


@pytest.mark.parametrize("victim", ["a-0", "c-0"])
def test_a_worker_may_be_replaced_at_any_moment_while_it_still_runs(victim):
    for step in range(24):
        job = start(train(), seed=step)
        witness, old = job.workers[1], job.workers[NAMES.index(victim)]
        new = job.worker(victim, train(), delay=0.02 + 0.008 * step)
        assert_exactly_once(job, witness)
        assert "replaced" in str(old.error)
        assert new.error is None


@seeds
def test_the_others_take_over_from_a_worker_that_leaves(seed):
    def leave(worker):
        yield from worker.declare()
        yield from worker.epoch(EXAMPLES, break_after=2)

    job = start(train(), seed, duplicates=0.3, names=NAMES[1:])
    job.worker("a-0", leave)
    assert_exactly_once(job, job.workers[0])
    assert [worker.protocol.is_chief for worker in job.workers[:2]] == [True, False]


@seeds
def test_a_late_request_gets_no_lease_for_a_worker_that_has_moved_on(seed):
    job = start(one_epoch(), seed, duplicates=1.0, names=NAMES[1:])
    job.worker("a-0", one_epoch(break_after=1))
    assert_exactly_once(job, job.workers[0])


def test_an_epoch_that_every_worker_breaks_out_of_still_settles():
    job = start(one_epoch(break_after=1))
    assert job.run()["epochs"][0]["examples_by_shard"] == [10 + 9 + 5] * SHARDS


@seeds
def test_stopping_leaves_all_shards_with_the_same_examples(seed):
    job = ScriptedJob(UNEQUAL, seed, duplicates=0.3).start_servers()
    stopper = job.worker("a-0", one_epoch(stop_after=1))
    job.worker("b-0", one_epoch())
    job.worker("c-0", one_epoch(), cut_push=(1, (2,)))
    job.on_death = job.died
    assert job.run()["state"] == "finished"
    [(result, counts)] = stopper.result
    assert result.stopped
    assert 15 <= result.examples < EXAMPLES
    assert counts.max() == 1 and (counts == counts[0]).all() and counts[0].sum() == result.examples


@pytest.mark.parametrize("delay", [0.03, 0.1, 0.2, 0.3, 0.4])
def test_a_latecomer_replays_past_collectives_and_then_takes_part(delay):
    job = start(train(epochs=4))
    late = job.worker(None, train(epochs=4), delay)
    assert_exactly_once(job, job.workers[0])
    assert (late.position.rank, late.position.world_size) == (3, 4)
    assert [result for result, _ in late.result] == [result for result, _ in job.workers[0].result]
    assert late.seeds == job.workers[0].seeds
    assert late.pushes


def test_a_latecomer_passes_over_a_model_that_has_been_replaced():
    def script(worker):
        yield from worker.declare(initial=7.0, width=2 * WIDTH)
        yield from worker.epoch(10)
        yield from worker.declare()
        yield 1.0
        yield from worker.epoch(EXAMPLES)
        return (yield from worker.counts())

    job = start(script)
    late = job.worker(None, script, delay=0.5)
    with pytest.warns(UserWarning, match="its own copy of that stays untrained"):
        assert job.run()["plan"] == 2
    np.testing.assert_array_equal(late.result, np.tile(np.arange(WIDTH) < EXAMPLES, (SHARDS, 1)))


def test_all_start_from_the_chiefs_weights():
    job = start(lambda worker: worker.declare(initial=worker.position.rank + 1.0))
    job.run()
    assert all((worker.result == 1).all() for worker in job.workers)
    assert [worker.protocol.is_chief for worker in job.workers] == [True, False, False]


def test_a_replaced_chiefs_task_moves_on_and_its_late_weights_are_refused():
    def stall(worker):
        def late(requests):
            yield 1.5
            return (yield from send(requests))

        send, worker.exchange.routes.send = worker.exchange.routes.send, late
        yield from worker.declare(initial=1.0)

    def script(worker):
        yield from worker.declare(initial=worker.position.rank + 1.0)
        yield 1.0
        return (yield from worker.counts())

    job = start(script, names=NAMES[1:])
    job.worker("a-0", stall)
    new = job.worker("a-0", script, delay=0.9)
    assert job.run()["state"] == "finished"
    assert "the chief to send its weights" in job.waits
    assert (new.result == 2).all()


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (one_epoch(width=64), ["models of", "variable 0 (counts)", "[3, 128]", "[3, 64]"]),
        (one_epoch(100), ["number of examples", "103", "100"]),
        (lambda worker: worker.declare(reference=4), ["batch_size", "8", "4"]),
        (lambda worker: worker.counts(), ["declaring a model", "waiting for the others"]),
    ],
)
def test_workers_that_differ_are_named_before_the_first_step(odd, words):
    job = start(one_epoch(), names=NAMES[:2])
    job.worker("c-0", odd)
    status = job.run()
    assert status["state"] == "failed"
    assert all(word in status["error"] for word in [*words, "c-0"])
    assert {str(worker.error) for worker in job.workers} == {status["error"]}
    assert not any(worker.pushes for worker in job.workers)


def test_a_barrier_does_not_stand_in_for_sharing_weights():
    job = start(lambda worker: worker.protocol.synchronize(changed=False), names=NAMES[1:])
    job.worker("a-0", lambda worker: worker.protocol.barrier())
    assert "different points of the script" in job.run()["error"]


def test_a_latecomer_that_differs_is_refused_and_the_job_goes_on():
    job = start(train())
    late = job.worker(None, one_epoch(100), delay=0.1)
    assert_exactly_once(job, job.workers[0])
    assert "number of examples" in str(late.error)


def test_the_job_ends_when_its_last_worker_is_a_refused_latecomer():
    def slow_and_different(worker):
        yield 1.0
        yield from worker.declare(width=64)

    def brief(worker):
        yield from worker.declare()
        yield 0.5

    job = start(brief)
    late = job.worker(None, slow_and_different, delay=0.2)
    assert job.run()["state"] == "finished"
    assert "differ" in str(late.error)


def test_a_model_that_does_not_fit_fails_on_every_worker():
    job = ScriptedJob(UNEQUAL).start_servers(memory=1000)
    workers = [job.worker(name, train()) for name in NAMES]
    assert "(10,752 bytes)" in job.run()["error"]
    assert all("does not fit" in str(worker.error) for worker in workers)


def test_an_epoch_needs_a_model():
    def script(worker):
        worker.trainer = Trainer(worker.protocol, CountingLearner(worker))
        yield from worker.epoch(5)

    assert "Declare a model first" in start(script).run()["error"]


def test_members_join_in_any_order_and_get_the_same_ranks():
    for order in list(itertools.permutations([*UNEQUAL.server_members, *NAMES]))[::37]:
        job = ScriptedJob(UNEQUAL)
        for turn, name in enumerate(order):
            if name in NAMES:
                job.worker(name, train(epochs=1), turn * 0.3, host="y" if name == "b-0" else "x")
            else:
                job.server(name, turn * 0.3)
        assert_exactly_once(job, job.workers[0])
        keys = ("rank", "local_rank", "node_rank", "world_size")
        positions = {worker.name: [getattr(worker.position, key) for key in keys] for worker in job.workers}
        assert positions == {"a-0": [0, 0, 0, 3], "c-0": [1, 1, 0, 3], "b-0": [2, 0, 1, 3]}


def test_a_cluster_of_counts_takes_any_names():
    job = ScriptedJob(Cluster.of(servers=1, workers=2))
    job.server("rack", address="server-0")
    workers = [job.worker(name, lambda worker: worker.declare()) for name in ("laptop", None)]
    assert job.run()["state"] == "finished"
    assert [worker.session.client.who for worker in workers] == ["laptop", "worker-0"]


def test_a_wrong_or_taken_name_is_refused_and_the_job_goes_on():
    job = start(train(epochs=20))  # a twin is refused only once the first server has clearly outlived its arrival
    typo, twin = job.worker("a-00", train()), job.server("s-1", delay=0.05, address="twin")
    assert_exactly_once(job, job.workers[0])
    assert "Did you mean 'a-0'?" in str(typo.error)
    assert "already has a server 's-1'" in str(twin.error)


def test_a_missing_member_is_named_and_then_fails_the_job():
    job = start(train(), names=NAMES[:2])
    status = job.run()
    assert "c-0 to join" in job.waits
    assert "waited 10 s for c-0 to join" in status["error"]
    assert all(isinstance(member.error, JobFailed) for member in (*job.workers, *job.servers.values()))
    assert TIMEOUT < job.now < TIMEOUT + 1  # all have been told, so the job does not linger


def test_a_silent_server_with_no_copy_is_named_and_then_fails_the_job():
    job = start(train())
    job.at(0.15, job.servers["s-1"].kill)
    error = job.run()["error"]
    assert "s-1" in error and "10 s" in error
    assert all("s-1" in str(worker.error) for worker in job.workers)


def test_a_script_that_raises_ends_the_job_at_once():
    def raises(worker):
        yield from worker.declare()
        raise HetepsError("No data.")

    job = start(train(), names=NAMES[:2])
    job.worker("c-0", raises)
    assert job.run()["error"] == "No data."
    assert job.now < 1
    assert isinstance(job.workers[0].error, JobFailed)


def test_nobody_waits_for_a_worker_that_ended_without_joining():
    job = start(train(), names=NAMES[:2])
    job.at(1.0, job.tell, Exited("c-0"))
    assert_exactly_once(job, job.workers[0])
    assert job.workers[0].position.world_size == 2


def test_a_worker_that_ends_while_it_waits_to_join_does_not_disturb_the_others():
    job = ScriptedJob(UNEQUAL).start_servers()
    witness, gone = job.worker("a-0", train()), job.worker("b-0", train())
    job.at(0.1, gone.kill)
    job.at(0.1, job.tell, Exited("b-0"))
    job.worker("c-0", train(), delay=0.15)
    assert_exactly_once(job, witness)


def test_the_job_ends_when_every_worker_has_gone_before_the_last_server_joins():
    job = ScriptedJob(UNEQUAL)
    for delay, name in enumerate(UNEQUAL.server_members):
        job.server(name, 0.1 * delay)
    for name in NAMES:
        job.at(0.05, job.tell, Exited(name))
    assert job.run()["state"] == "finished"
    assert job.now < 1


def test_a_late_request_does_not_change_the_final_report():
    job = start(train())
    status = job.run()
    answer = job.tell(PollCommand(Statistics(bytes=0)), job.members.nodes["s-0"].client.context())
    assert answer.command == Stop()
    assert job.status() == status


def test_a_worker_that_comes_after_the_end_is_told_so():
    job = start(train(epochs=1))
    assert job.run()["state"] == "finished"
    join = Join(None, MemberInfo("worker", None, "late", 9, "h"))
    assert job.tell(join, Context(instance_id="late")).is_a(JobEnded)
