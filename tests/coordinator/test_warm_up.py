"""What a fleet's warm-up outlives, and what its workers know of their replies."""

import pytest

from heteps.optimizers.sgd import SGD
from heteps.protocol.layout import Layout, Variable
from heteps.protocol.messages.training import Mode, ModelSignature, Payload
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Update
from tests.support.scripted_jobs import start


def declare(worker, iterations, width=64):
    """Returns the memory that the model's clock starts with."""
    variables = [Variable("w", (3, width), "float32", 4, SGD().spec())]
    signature = ModelSignature(variables, 8, Mode())
    yield from worker.protocol.declare(Buffers(Layout(variables)), signature, Payload(iterations=[iterations]))
    shard = worker.job.members.nodes[worker.exchange.routes.shards[0].server].agent.shards.primaries()[0]
    return shard.state().clocks[0].grown


def test_a_model_keeps_only_the_memory_that_it_has_gained_in_this_job():
    def script(worker):
        found = []
        for iterations, width in [(5000, 64), (5300, 64), (5300, 128), (5700, 64), (0, 64)]:
            found.append((yield from declare(worker, iterations, width)))
            yield from worker.protocol.barrier()
        return found

    job = start(script)
    job.run()
    assert job.workers[0].result == pytest.approx([0, 30, 0, 70, 0])


@pytest.mark.parametrize("ahead", [True, False])
def test_a_worker_knows_whether_a_fresh_push_was_answered_with_the_true_weights(ahead):
    def script(worker):
        yield from declare(worker, 0)
        if worker.position.rank == 0:
            worker.exchange.buffers.gradients[0][:] = 1
            yield from worker.exchange.apply(Update(0.1, 8, ahead=ahead))
            told, reply = worker.exchange.exact, worker.exchange.buffers.weights[0].copy()
            yield from worker.exchange.pull()
            found.append((told, bool((reply == worker.exchange.buffers.weights[0]).all())))
        yield from worker.protocol.barrier()

    found, job = [], start(script)
    job.run()
    assert found == [(not ahead, not ahead)]
