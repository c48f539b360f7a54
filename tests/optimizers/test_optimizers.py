import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heteps import optimizers
from heteps.config.cluster import WorkerGroup
from heteps.errors import HetepsError
from heteps.optimizers.adam import Adam, AdamW
from heteps.optimizers.batches import batch_sizes, expected_lag
from heteps.optimizers.kernels import all_finite
from heteps.optimizers.kernels.gather import Gather
from heteps.optimizers.sgd import SGD
from heteps.optimizers.staleness import Step
from heteps.servers.shard.shard import Shard
from tests.support.shards import assign, pull, push, spec

BATCHES = (80, 72, 40, 7)
# Whose push arrives next. The last worker's are so stale that they count in the lag only in part.
TURNS = [int(worker) for worker in "0120102101201201021012010213001122013"]
LAG = 1.75
_random = np.random.RandomState(0)
WEIGHTS = _random.normal(size=4).astype(np.float32)
GRADIENTS = (_random.normal(0.3, 1, (len(TURNS), 4)) * [1, 1e-3, 10, 1e-7]).astype(np.float32)

DOCUMENTED = [Adam(), SGD(momentum=0.9), SGD()]
RULES = [
    *DOCUMENTED,
    SGD(momentum=0.8, nesterov=True, weight_decay=0.1),
    Adam(beta_1=0, beta_2=0.5, amsgrad=True),
    AdamW(),
]


def documented(rule, rate, grown, ahead):
    """The staleness, weights and reply after every push, by the formulas of docs/performance.md and architecture.md."""
    w, m, v, empty, lag, time, pulled_at = WEIGHTS.astype(float), 0.0, 0.0, 1.0, LAG, 0.0, [0.0] * len(BATCHES)
    adam = isinstance(rule, Adam)
    own = 1 / (1 - (rule.beta_1 if adam else rule.momentum))
    for worker, g in zip(TURNS, GRADIENTS.astype(float), strict=True):
        k, staleness = BATCHES[worker] / 64, time - pulled_at[worker]
        lag += (min(staleness, 4 * (1 + lag)) - lag) * k / (k + 20 + 2 * lag)
        time = pulled_at[worker] = time + k
        grown = min(grown + k / 10, 2 * (20 * lag + 2 * lag**2))
        needed = own + 20 * lag + (0.2 if adam else 2) * lag**2
        memory = min(needed, own + 2 * lag + grown)
        m = g + (1 - 1 / memory) ** k * (m - g)
        if adam:
            keep = (1 - 1 / (1 / (1 - rule.beta_2) + memory - own)) ** k
            v, empty = k * g * g + keep * (v - k * g * g), empty * keep
            scale = rate * math.sqrt(1 - empty) / (1 - rule.beta_1**time) / (np.sqrt(v) + rule.epsilon)
        else:
            scale = rate / (1 - rule.momentum)
        scale = scale * max(memory / needed / (1 if ahead or adam else (1 + lag) ** 0.2), 1 / (1 + lag))
        w = w - k * scale * (m + (1.5 if ahead else 2) * lag / memory * (g - m))
        horizon = 1.5 * lag * ahead
        coast = memory * (1 - (1 - 1 / memory) ** horizon)
        yield [staleness, *w, *(w - scale * (coast * m + (horizon - coast) * g))]


@pytest.mark.parametrize("rule", DOCUMENTED, ids=repr)
@pytest.mark.parametrize(("grown", "ahead"), [(0, True), (20, True), (1000, True), (20, False)])
def test_kernels_agree_with_the_documented_rule_on_stale_unequal_pushes(rule, grown, ahead):
    made, pulled_at, start = spec((rule, 4), lag=LAG), [0] * len(BATCHES), 0
    made.clocks[0].grown = grown
    assign(shard := Shard(made), WEIGHTS)
    for worker, gradient, expected in zip(TURNS, GRADIENTS, documented(rule, 0.01, grown, ahead), strict=True):
        sent = push(
            gradient, start=start, examples=BATCHES[worker], pulled_at=pulled_at[worker], rate=0.01, ahead=ahead
        )
        reply = shard.push(sent)
        start = pulled_at[worker] = reply.clock
        found = [reply.staleness, *pull(shard, 4), *sent.into[0].view(np.float32)]
        np.testing.assert_allclose(found, expected, rtol=5e-6, atol=5e-6)
        assert reply.ahead == ahead


def textbook(rule, rate):
    """The weights after every gradient, by the one-machine formulas."""
    w, m, v, peak = WEIGHTS.astype(float), 0.0, 0.0, 0.0
    for t, g in enumerate(GRADIENTS.astype(float), 1):
        w = w * (1 - rate * rule.weight_decay)
        if isinstance(rule, SGD):
            m = rule.momentum * m - rate * g
            w = w + (rule.momentum * m - rate * g if rule.nesterov else m)
        else:
            m, v = rule.beta_1 * m + (1 - rule.beta_1) * g, rule.beta_2 * v + (1 - rule.beta_2) * g * g
            peak = np.maximum(peak, v) if rule.amsgrad else v
            w = w - rate * math.sqrt(1 - rule.beta_2**t) / (1 - rule.beta_1**t) * m / (np.sqrt(peak) + rule.epsilon)
    return w


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_one_worker_follows_the_textbook_across_a_move_to_another_shard(rule):
    shard, clock = Shard(spec((rule, 4))), 0
    assign(shard, WEIGHTS)
    for step, gradient in enumerate(GRADIENTS):
        if step == 10:
            old, shard, clock = shard, Shard(spec((rule, 4), iterations=step)), 0
            for array in range(1 + len(rule.slots)):
                assign(shard, pull(old, 4, array=array), array=array)
        sent = push(gradient, start=clock, pulled_at=clock, rate=0.01)
        clock = shard.push(sent).clock
        assert sent.into[0].view(np.float32).tolist() == pull(shard, 4).tolist()
    np.testing.assert_allclose(pull(shard, 4), textbook(rule, 0.01), rtol=1e-5, atol=2e-6)


ROW_RULES = [(name, {}) for name in optimizers.OPTIMIZERS] + [
    ("sgd", {"momentum": 0.5, "nesterov": True}),
    ("adam", {"amsgrad": True}),
    ("rmsprop", {"centered": True}),
]


@pytest.mark.parametrize(("name", "settings"), ROW_RULES, ids=str)
def test_chosen_rows_are_updated_as_dense_weights_are_at_lag_0_and_the_others_stay(name, settings):
    rule, random, width = optimizers.named(name, settings), np.random.default_rng(0), 19
    dense = np.array([[[rule.initial(slot)] * width for slot in ("", *rule.slots)]] * 6, np.float32)
    dense[:, 0] = random.normal(size=(6, width))
    kept = [0, *(1 + rule.slots.index(slot) for slot in rule.row_slots)]
    rows, scalars, time = np.ascontiguousarray(dense[:, kept]), rule.scalars(0), 0.0
    assert "smoothing" not in rule.row_slots
    for weight, at in [(1.0, [4, 0, 2]), (0.5, []), (1.25, [2, 5]), (0.3, [0, 2, 4, 5])]:
        step, before = Step(0.01, weight, 3.0, 0.0, time), list(scalars)
        gradient = random.normal(size=(len(at), width)).astype(np.float32)
        rule.apply_rows(step._replace(lag=2.0), scalars, rows, np.array(at, np.int64), gradient)
        for index, values in zip(at, gradient, strict=True):
            rule.apply(step, list(before), dense[index, 0], dense[index, 1:], values, np.empty_like(values))
        rule.prepare(step, before)
        np.testing.assert_array_equal(rows, dense[:, kept])
        assert scalars == before
        time += weight


@pytest.mark.parametrize(("slots", "at", "width"), [(2, [3], 4), (2, [-1], 4), (1, [0], 4), (2, [0], 5)])
def test_rows_that_do_not_fit_never_reach_a_kernel(slots, at, width):
    rows, gradient, scalars = np.zeros((3, 1 + slots, 4), np.float32), np.ones((1, width), np.float32), [1.0, 1.0]
    with pytest.raises(ValueError, match="row"):
        Adam().apply_rows(Step(0.01, 1.0, 0.0, 0.0), scalars, rows, np.array(at), gradient)
    assert scalars == [1.0, 1.0]


@given(st.lists(st.floats(width=32), max_size=40))
def test_the_check_for_nan_agrees_with_numpy(values):
    bits, copy = np.array(values, np.float32).view(np.uint32), np.zeros(len(values), np.uint32)
    assert all_finite(bits) == Gather([bits.shape], [0], copy)([bits.view(np.float32)]) == np.isfinite(values).all()
    assert (copy == bits).all()


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("addam", {}, "Did you mean 'adam'"),
        ("Adam", {"beta1": 0.5}, "Did you mean 'beta_1'"),
        ("adam", {"beta_2": 1}, "below 1"),
        ("adamw", {"epsilon": 0}, "above 0"),
        ("sgd", {"momentum": 1}, "below 1"),
        *(("sgd", {"momentum": bad}, "number from 0 up") for bad in (-0.1, math.nan, "0.9", None)),
    ],
)
def test_a_bad_optimizer_is_refused(name, settings, words):
    with pytest.raises(HetepsError, match=words):
        optimizers.named(name, settings)


@pytest.mark.parametrize(
    ("groups", "sizes"),
    [
        ([{"speed": 10}, {"speed": 9}, {"speed": 5}], [80, 72, 40]),
        ([{"batch_size": 7}, {}, {"speed": 3}, {"speed": 1}], [7, 64, 96, 32]),
        ([{"speed": 1e6, "max_batch_size": 100}, {"speed": 1}, {"max_batch_size": 16}], [100, 1, 16]),
        ([{"speed": 1e-320}], [64]),
    ],
)
def test_batches_follow_batch_size_else_speed_else_the_reference(groups, sizes):
    assert list(batch_sizes({str(n): WorkerGroup(**g) for n, g in enumerate(groups)}, 64).values()) == sizes


def test_the_first_lag_is_what_the_others_apply_while_the_largest_worker_computes():
    assert (expected_lag([64], 64), expected_lag([80, 72, 40], 64)) == (0, 1.75)


@pytest.mark.parametrize(
    "name, settings",
    [
        ("adan", {}),
        ("adam", {"beta_3": 0.5}),
        ("adam", {"beta_1": 1.0}),
        ("sgd", {"momentum": "0.9"}),
        ("delta", {"forget": None}),
    ],
)
def test_a_spec_that_names_no_valid_rule_is_a_value_error(name, settings):
    with pytest.raises(ValueError, match="is not an update rule"):
        optimizers.from_spec({"name": name, "settings": settings})
