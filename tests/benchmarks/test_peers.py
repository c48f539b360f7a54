"""The peers benchmark: its interpolation, its sharing of examples, and the weights of DDP's unequal batches."""

import math

import pytest
import torch

from benchmarks.peers import choices, processes
from benchmarks.peers.fleets import FLEETS
from benchmarks.peers.lengths import bracket, equivalent_epochs
from benchmarks.peers.spaces import SPACES, split
from benchmarks.peers.training import Ddp, PeerTraining, PostLocal
from benchmarks.peers.worker import batches_of
from benchmarks.peers.workloads import WORKLOADS, held_out_loss, loss, order, schedule


@pytest.mark.parametrize("guess", [4, 12, 90])
def test_the_length_that_reaches_the_target_is_found_from_any_guess(guess):
    found = bracket(lambda epochs: [math.log(10 / epochs) + noise for noise in (-0.1, 0.1)], guess)
    assert (found.short, found.long) == (8, 12)
    assert (found.epochs, found.error) == pytest.approx((10, 0.1))


def test_a_target_that_no_run_reaches_has_no_length():
    assert bracket(lambda epochs: [1 / epochs], 8) is None
    assert bracket(lambda epochs: [math.inf], 8) is None


def test_one_machines_curve_goes_on_beyond_its_ends():
    assert [equivalent_epochs({4: 3.0, 8: 2.0}, each) for each in (4.0, 2.0, 1.0)] == pytest.approx([2, 8, 16])


def test_a_global_batch_is_split_by_speed():
    assert split(24, FLEETS["slow"].speeds) == (10, 9, 5)
    assert split(8, FLEETS["slow"].speeds) == (4, 3, 1)


def test_workers_share_out_one_machines_examples():
    engine = PostLocal(rate=1, batches=(4, 3, 2), periods=(5, 4, 2), start=3)
    each = [list(batches_of(PeerTraining("cnn", engine, 2, 7), rank, 1000)) for rank in range(3)]
    assert [[len(batch) for batch in batches] for batches in each] == [[4] * 13, [3] * 11, [2] * 7]
    taken = torch.cat([batch for batches in each for batch in batches])
    assert sorted(taken.tolist()) == sorted(order(1000, len(taken), 7).tolist())


def test_every_choice_is_for_a_known_peer():
    assert {key.partition("/")[2] for key in choices.load()} <= set(SPACES)


def test_ddp_with_unequal_batches_equals_one_machine_with_their_sum(tmp_path):
    workload, steps, engine = WORKLOADS["transformer"], 20, Ddp(rate=0.005, batches=(7, 1), buckets=4)
    with processes.on_loopback(2, tmp_path, nice=False) as workers:
        outcome = workers.train(PeerTraining("transformer", engine, steps, seed=1))

    (x, y), held_out = workload.parts(None)
    model = workload.model(1)
    optimizer = workload.optimizer(model, engine.rate)
    scheduler = schedule(optimizer, steps)
    for indices in order(len(x), steps * 8, 1).split(8):
        optimizer.zero_grad()
        loss(model, x[indices], y[indices]).backward()
        workload.clip(model)
        optimizer.step()
        scheduler.step()
    assert outcome.loss == pytest.approx(held_out_loss(model, held_out), abs=1e-4)
