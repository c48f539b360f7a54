"""`heteps.Client` alone, on its embedded server."""

import gc
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from heteps import Client, HetepsError
from tests.support.commands import until

ONES = {"w": np.ones(4)}


@pytest.fixture
def client() -> Iterator[Client]:
    with Client() as made:
        made.declare({"w": np.zeros(4)}, learning_rate=1, batch_size=8)
        yield made


def test_alone_it_is_the_chief(client: Client) -> None:
    assert (client.is_chief, client.rank, client.local_rank, client.node_rank, client.world_size) == (True, 0, 0, 0, 1)


def test_a_push_is_a_step_weighted_by_its_examples(client: Client) -> None:
    first = client.push(ONES)
    assert_array_equal(client.push(ONES, examples=4)["w"], -1.5)
    assert_array_equal(client.push(ONES, learning_rate=0.25)["w"], -1.75)
    assert_array_equal(client.pull()["w"], -1.75)
    assert_array_equal(first["w"], -1)  # a copy, which later steps leave alone


def test_many_variables_in_any_order_each_get_their_own_gradient(client: Client) -> None:
    random = np.random.default_rng(0)
    shapes = [*[(3, 5)] * 40, *[(4000,)] * 20, *[()] * 9, *[(0, 2)] * 9, (7,), (5000,)]
    expected = {f"v{n}": random.integers(9, size=shapes[n]).astype(np.float32) for n in random.permutation(len(shapes))}
    client.declare(expected, learning_rate=1)
    for kind in (np.float32, np.float64, np.float32):
        names = random.permutation(list(expected)).tolist()
        gradients = {name: random.integers(9, size=expected[name].shape).astype(kind) for name in names}
        weights, expected = client.push(gradients), {name: old - gradients[name] for name, old in expected.items()}
        assert list(weights) == list(expected)
        for name, array in weights.items():
            assert type(array) is np.ndarray and array.flags.c_contiguous
            assert_array_equal(array, np.asarray(expected[name], np.float32), strict=True)
            array[...] = -100  # which must reach no other, and no later step
    gradients["v17"][2, 4] = np.inf
    with pytest.raises(HetepsError, match="gradient of v17 on"):
        client.push(gradients)
    gradients["v17"] = gradients["v16"].T
    with pytest.raises(HetepsError, match=r"'v17' has shape \(5, 3\), not \(3, 5\)"):
        client.push(gradients)
    assert_array_equal(client.pull()["v16"], expected["v16"])


def test_a_gradient_is_scanned_for_nan_on_the_server_only_if_it_is_rounded(monkeypatch) -> None:
    scans = []
    monkeypatch.setattr("heteps.servers.shard.shard.all_finite", lambda bits: not scans.append(bits.size))
    for compression, count in (("none", 0), ("bf16", 1)):
        monkeypatch.setenv("HETEPS_COMPRESSION", compression)
        with Client() as client:
            client.declare({"w": np.zeros(4)})
            client.push(ONES)
        assert len(scans) == count


def test_adam_follows_its_formula(client: Client) -> None:
    random = np.random.default_rng(0)
    weights, mean, square = random.normal(size=9), np.zeros(9), np.zeros(9)
    client.declare({"w": weights}, "adam", learning_rate=0.01, beta_1=0.8)
    for step in range(1, 20):
        gradient = random.normal(size=9)
        mean, square = 0.8 * mean + 0.2 * gradient, 0.999 * square + 0.001 * gradient**2
        weights = weights - 0.01 * np.sqrt(1 - 0.999**step) / (1 - 0.8**step) * mean / (np.sqrt(square) + 1e-7)
        assert_allclose(client.push({"w": gradient})["w"], weights, atol=1e-5)


def test_any_real_array_is_a_variable(client: Client) -> None:
    values: dict[str, Any] = {
        "scalar": 2,
        "empty": np.zeros((0, 3)),
        "list": [[1, 2], [3, 4]],
        "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "strided": np.arange(8, dtype=np.float32)[::-2],
        "big-endian": np.arange(3, dtype=">f4"),
        "read-only": np.frombuffer(np.float32([5, 6]).tobytes(), np.float32),
    }
    assert list(client.declare(values, learning_rate=0.5)) == list(values)
    for name, found in client.push(values).items():
        assert_array_equal(found, np.asarray(values[name], np.float32) / 2, strict=True)


def test_a_short_last_batch_takes_a_full_step(client: Client) -> None:
    batches = []
    for rows in client.batches(20, shuffle=False):
        batches.append(rows.tolist())
        client.push(ONES)
    assert batches == [list(range(8)), list(range(8, 16)), list(range(16, 20))]
    assert_array_equal(client.pull()["w"], -3)


REFUSALS: list[tuple[Callable[[Any], object], str]] = [
    (lambda c: c.declare(ONES, "addam"), "Did you mean 'adam'"),
    (lambda c: c.declare(ONES, momentun=0.9), "Did you mean 'momentum'"),
    (lambda c: c.declare(ONES, momentum=2), "momentum"),
    (lambda c: c.declare(ONES, learning_rate=-1), "learning_rate must be"),
    (lambda c: c.declare(ONES, batch_size=0), "batch_size must be"),
    (lambda c: c.declare([np.ones(4)]), "dict from names"),
    (lambda c: c.declare({}), "nothing to train"),
    (lambda c: c.declare({"w": ["a"]}), "real numbers"),
    (lambda c: c.declare({"w": [[1], [1, 2]]}), "rows differ"),
    (lambda c: c.declare({"w": [np.nan]}), "'w' holds NaN"),
    (lambda c: c.push({"v": np.ones(4)}), "one gradient for each of ['w']"),
    (lambda c: c.push({"w": np.ones((2, 2))}), "shape (2, 2), not (4,)"),
    (lambda c: c.push({"w": [0, 0, 0, np.nan]}), "w on worker-0 holds NaN"),
    (lambda c: c.push({"w": [0, 0, 0, 1e300]}), "infinity"),
    (lambda c: c.push(ONES, examples=0.5), "examples must be"),
    (lambda c: c.push(ONES, learning_rate=np.nan), "learning_rate must be"),
    (lambda c: c.batches(0), "examples must be"),
    (lambda c: list(c.batches(16)), "was not pushed"),
    (lambda c: [c.push(ONES, examples=3) for _ in c.batches(16)], "not the size of the current batch"),
    (lambda c: [c.barrier() for _ in c.batches(16)], "between epochs"),
]


def test_a_bad_argument_is_refused_and_changes_nothing(client: Client) -> None:
    for steps, (call, message) in enumerate(REFUSALS, 1):
        with pytest.raises(HetepsError, match=re.escape(message)):
            call(client)
        gc.collect()
        assert_array_equal(client.push(ONES)["w"], -steps, message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"address": "nowhere"}, "is not an address"),
        ({"address": ("127.0.0.1", 0)}, "address must be a string"),
        ({"name": 3}, "name must be a string"),
        ({"timeout": 0}, "number of seconds"),
        ({"timeout": [3]}, "number of seconds"),
    ],
)
def test_bad_ways_to_join(arguments: dict[str, Any], message: str) -> None:
    with pytest.raises(HetepsError, match=message):
        Client(**arguments)


def test_calls_out_of_order() -> None:
    with Client() as client:
        with pytest.raises(HetepsError, match="Call declare first"):
            client.pull()
        client.declare(ONES)
        for _ in client.batches(1):
            client.push(ONES)
            with pytest.raises(HetepsError, match="pushed already"):
                client.push(ONES)
    client.close()
    with pytest.raises(HetepsError, match="closed"):
        client.pull()


def test_the_epoch_after_a_break_is_whole(client: Client) -> None:
    for _ in client.batches(80):
        client.push(ONES)
        break
    client.push(ONES)
    abandoned: Any = client.batches(80)
    next(abandoned)
    seen: list[int] = []
    for rows in client.batches(80):
        abandoned = None
        seen.extend(rows)
        client.push(ONES)
    assert sorted(seen) == list(range(80))
    assert_array_equal(client.pull()["w"], -12)


def test_closing_frees_ports_and_shared_memory() -> None:
    def held() -> tuple[int, int]:
        gc.collect()
        listening = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
        maps = Path("/proc/self/maps")
        return len(listening), maps.read_text().count("memfd:heteps") if maps.exists() else 0

    ports, segments = held()
    with Client() as client:
        client.declare(ONES)
        assert held()[0] > ports
    del client
    until(lambda: held()[0] <= ports and held()[1] <= segments)


@pytest.mark.parametrize(("correction", "weight"), [("none", -3), ("divide", -2.5)])
def test_the_correction_reaches_the_shard(correction: str, weight: float) -> None:
    with Client() as client:
        client.declare({"w": [0]}, learning_rate=1, batch_size=1, correction=correction)
        client.push({"w": [1]}, examples=2)
        client._exchange.clocks = [[0]]  # as if another worker had made that push
        assert client.push({"w": [1]})["w"] == weight
