"""`broadcast` and `gather` through faults, and collectives that go on without a straggler."""

import numpy as np
import pytest

from heteps.protocol.messages.training import Arrive, FinishTask
from tests.support.scripted_jobs import WIDTH, ScriptedJob, cluster

NAMES = ("w-0", "w-1", "w-2")
LONG = 100_000  # numbers, which take several chunks


def own(worker, size=LONG):
    return np.full(size, worker.job.workers.index(worker))


def share(worker):
    chiefs = yield from worker.protocol.broadcast(own(worker))
    everyones = yield from worker.protocol.gather(own(worker, LONG // (1 + worker.position.rank)))
    yield from worker.declare()
    yield from worker.epoch(WIDTH)
    yield 1.0
    return [(*set(array), len(array)) for array in (chiefs, *everyones)]


def start(script=share, **settings):
    job = ScriptedJob(cluster(w={"replicas": 3}), duplicates=0.1, **settings).start_servers()
    return job, [job.worker(name, script) for name in NAMES]


def kill_at(job, worker, kind, number):
    def on_request(server, request):
        if isinstance(request.message, kind) and request.message.number == number and worker.process.alive:
            worker.kill()
            job.at(0.01, job.died, worker)

    job.on_request = on_request


WHOLE = [(0, LONG), (0, LONG), (1, LONG // 2), (2, LONG // 3)]


def test_all_get_the_chiefs_value_and_the_list_by_rank_even_if_they_come_late():
    job, workers = start()
    late = job.worker("w-3", share, delay=0.8)
    assert job.run()["state"] == "finished"
    assert [worker.result for worker in (*workers, late)] == [WHOLE] * 4


def test_a_resumed_job_gets_the_values_of_the_first_run():
    first, _ = start(folder="memory")
    first.run()
    second = ScriptedJob(cluster(w={}), folder="memory")
    second.members._disk = first.members._disk
    second.workers.append(second.start_servers().servers["s-0"])  # so that its worker's own values differ
    worker = second.worker("w-0", share)
    assert second.run()["state"] == "finished"
    assert worker.result == WHOLE


def test_the_values_of_two_chiefs_are_never_mixed():
    job, workers = start()
    kill_at(job, workers[0], FinishTask, 1)
    assert job.run()["state"] == "finished"
    chief = workers[1].result[0][0]
    assert chief in (1, 2) and workers[1].result == workers[2].result == [(chief, LONG), *WHOLE[2:]]


def test_a_worker_that_is_lost_in_the_middle_of_its_value_is_left_out():
    job, workers = start()
    kill_at(job, workers[1], Arrive, 6)
    assert job.run()["state"] == "finished"
    assert workers[0].result == workers[2].result == [*WHOLE[:2], WHOLE[3]]


def test_the_values_outlive_the_coordinator():
    job, workers = start(copies=2)
    kill_at(job, job.servers["s-0"], Arrive, 6)
    job.died = lambda member: None
    assert job.run()["coordinator"] != "s-0"
    assert [worker.result for worker in workers] == [WHOLE] * 3


def test_a_new_chief_does_not_broadcast_the_none_of_one_that_is_not_chief():
    def script(worker):
        if chief := worker.protocol.is_chief:
            worker.kill()
            worker.job.died(worker)
            yield 0.0
        return (yield from worker.protocol.broadcast("words" if chief else None))

    job, _ = start(script)
    assert "The chief was lost before its broadcast" in job.run()["error"]


@pytest.mark.parametrize("slow", ["w-0", "w-2"])
def test_a_barrier_goes_on_without_a_straggler_and_a_gather_waits_for_it(slow):
    def script(worker):
        yield from worker.declare()
        if worker.name == slow:
            job.coordinator.job.membership.members[slow].straggler = True
            yield 5.0
        yield from worker.protocol.synchronize(changed=False)
        passed = job.now
        return passed, worker.protocol.is_chief, (yield from worker.protocol.gather(worker.name))

    job, workers = start(script)
    assert job.run()["state"] == "finished"
    assert [worker.result[0] > 5 for worker in workers] == [name == slow for name in NAMES]
    assert sum(worker.result[1] for worker in workers if worker.name != slow) == 1
    assert [worker.result[2] for worker in workers] == [list(NAMES)] * 3
