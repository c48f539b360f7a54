"""Every kind of data gives each example once an epoch, through faults. Where it cannot, the report says how many."""

import numpy as np
import pytest
import tensorflow as tf

from heteps.workers import randomness
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.input_pipeline import source_of
from heteps.workers.keras.reader import BatchReader
from heteps.workers.tensorflow.backend import TensorFlowBackend
from heteps.workers.tensorflow.shuffles import Shuffles
from tests.support.counting import assert_counted
from tests.support.counting_sources import KINDS, TWO_BATCHES, counting_source, endless
from tests.support.schedules import EPOCHS, GUARDS, Schedule

SEEDS = [GUARDS.index(guard) for guard in ("copies", "checkpoints", "resume")]


def inexact(result):
    return sum(epoch["inexact_examples"] for epoch in result.report["epochs"])


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_each_example_once_through_random_faults(kind):
    with counting_source(kind) as seen:
        for seed in SEEDS:
            result = Schedule(seed).run()
            assert_counted(result.weights["counts"], EPOCHS, 1e-3)
            assert inexact(result) == 0
    assert seen.back


def test_a_generator_that_cannot_go_back_is_counted_and_ends_no_epoch_early(caplog):
    with counting_source("generator", generator_bytes=TWO_BATCHES):
        result = Schedule(SEEDS[0]).run()
    counts = result.weights["counts"].round()
    assert (counts.sum(axis=1) == counts.shape[1] * EPOCHS).all()
    assert 0 < np.maximum(EPOCHS - counts, 0).sum(axis=1).max() <= inexact(result)
    assert "cannot read again" in caplog.text


def numbered(numbers, first=lambda number: number):
    return ([np.full(4, first(number)), np.full(4, number)] for number in numbers)


def read(reader, *numbers):
    return [found and (int(found[0][1][0]), found[1]) for found in map(reader.batch, numbers)]


def test_a_reader_goes_back_although_the_inputs_are_augmented():
    def batches():
        return numbered(range(8), lambda number: np.random.default_rng().random())

    assert read(BatchReader(batches(), batches, 0), 5, 2, 7, 8, 0) == [(5, True), (2, True), (7, True), None, (0, True)]


@pytest.mark.parametrize("again", [lambda rest: rest, lambda rest: iter(()), lambda rest: numbered(range(99, 0, -1))])
def test_a_reader_notices_data_that_does_not_come_again(again):
    batches = numbered(range(99))
    reader = BatchReader(batches, lambda: again(batches), 0)
    assert read(reader, 5, 2, 3) == [(5, True), (5, False), (5, False)]


def test_equal_labels_do_not_pass_for_the_same_batches():
    def batches(numbers):
        return ([np.full(4, number), np.zeros(4)] for number in numbers)

    reader = BatchReader(batches(range(9)), lambda: batches(range(9, 0, -1)), 0)
    assert [reader.batch(number)[1] for number in (5, 2)] == [True, False]


def test_workers_agree_on_a_generator_that_a_second_fit_goes_on_with():
    def second_fit(trained):
        with randomness.seeded(0):
            arguments = FitArguments(endless(64, 4))
            first = source_of(TensorFlowBackend(None), arguments)
            first.take(4 * trained, 4 * trained + 4, 0)
            first.close(4 * 20)
            return source_of(TensorFlowBackend(None), arguments).sample[0].tolist()

    with randomness.seeded(0):
        expected = next(rows.tolist() for number, (rows, _) in enumerate(endless(64, 4)) if number == 20)
    assert second_fit(3) == second_fit(19) == expected


def test_each_new_generator_draws_other_batches():
    with randomness.seeded(0):
        one, other = (source_of(TensorFlowBackend(None), FitArguments(endless(64, 4))).sample[0] for _ in range(2))
    assert one.tolist() != other.tolist()


RANGE = tf.data.Dataset.range
PIPELINES = {
    "one shuffle": lambda: RANGE(20).shuffle(20, 1),
    "two shuffles": lambda: RANGE(20).shuffle(20, 1).shuffle(5, 2).prefetch(2),
    "a random choice": lambda: tf.data.Dataset.sample_from_datasets(
        [RANGE(10), RANGE(10, 20)], seed=1, rerandomize_each_iteration=True
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_passes_have_tensorflows_own_orders_however_often_they_are_opened(name):
    plain, ours = PIPELINES[name](), PIPELINES[name]()
    expected, shuffles = [list(plain.as_numpy_iterator()) for _ in range(3)], Shuffles(ours)
    assert expected[0] != expected[1]
    next(iter(ours))
    for order in expected:
        for _ in range(2):
            shuffles.rewind()
            assert list(ours.as_numpy_iterator()) == order
        shuffles.advance()


def test_every_pass_of_every_fit_has_a_new_order():
    dataset, orders = RANGE(64).shuffle(64, 1).map(lambda row: (row, row)).batch(64), set()
    for _ in range(2):
        source = source_of(TensorFlowBackend(None), FitArguments(dataset))
        for _ in range(2):
            source.restart(source.prepare())
            orders.add(tuple(source.take(0, 64, 64)[0]))
        source.close(0)
    assert len(orders) == 4
