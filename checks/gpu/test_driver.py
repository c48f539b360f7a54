"""Checks of what Numba's simulator cannot show: that the kernels compile, and call the driver in the right order."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
import pytest

from checks.gpu.conftest import CHUNK, Driver
from heteps import optimizers
from heteps.errors import HetepsError, Moved
from heteps.optimizers.outer import Average, Outer
from heteps.optimizers.plain import AddDelta, Frozen
from heteps.optimizers.rule import Rule
from heteps.optimizers.staleness import Step
from heteps.servers.stores.cuda import open_device
from tests.servers.stores.cuda.rules import RULES

if TYPE_CHECKING:
    from heteps.servers.stores.cuda.store import Gpu

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

SIZE = 7 * CHUNK + 20
STEP = Step(rate=0.1, size=0.5, staleness=2.0, lag=1.5)
ADAM = optimizers.named("adam", {})


def assert_compiled(kernel: Any, driver: Driver) -> None:
    """Once, so that no push has waited for it again, and in single precision: most GPUs are slow in double."""
    (ptx,) = kernel.inspect_asm().values()
    assert f".target sm_{driver['capability']}" in ptx and re.search(r"st\.(global\.)?[fbu]32", ptx)
    assert ".f64" not in ptx


@pytest.mark.parametrize(
    "rule", [*(optimizers.named(*each) for each in RULES), AddDelta(), AddDelta(0.1), Outer(), Average()], ids=repr
)
def test_every_rule_compiles_to_machine_code_and_is_launched(gpu: "Gpu", driver: Driver, rule: Rule) -> None:
    from heteps.servers.stores.cuda import kernels

    store, buffer = gpu.store(rule, 0, SIZE, rule.scalars(0)), np.zeros(SIZE, np.uint8)
    for step in (STEP, STEP._replace(rate=0.0), STEP._replace(ahead=False)):
        driver["launches"] = 0
        store.apply(step, buffer, buffer)
        assert driver["launches"] == 8
        assert_compiled(kernels.dense(rule.prepare(step, rule.scalars(0)).spec), driver)
    store.add(4, buffer[4:], 0.5)
    assert_compiled(kernels.add, driver)
    assert_compiled(kernels.fill, driver)


def test_a_push_crosses_on_three_streams_at_once_from_any_thread(gpu: "Gpu", driver: Driver) -> None:
    """No kernel runs here, so the reply is the gradient."""
    store = gpu.store(ADAM, 0, SIZE, ADAM.scalars(0))
    gradients = np.random.default_rng(0).integers(256, size=(8, SIZE), dtype=np.uint8)
    replies = np.zeros_like(gradients)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(store.apply, [STEP] * 8, gradients, replies))
    np.testing.assert_array_equal(replies, gradients)
    assert driver["most_busy_streams"] == 3


def test_bytes_return_from_any_row_and_offset(gpu: "Gpu") -> None:
    store, random = gpu.store(ADAM, 0, SIZE, ADAM.scalars(0)), np.random.default_rng(0)
    expected, found = random.integers(256, size=(2, store.arrays, SIZE), dtype=np.uint8)
    for row, values in enumerate(expected):
        store.write(row, 0, values)
    for row, offset, count in [(1, 3, SIZE - 4), (2, SIZE - 1, 1), (0, SIZE, 0), (0, 5, CHUNK + 1)]:
        expected[row, offset : offset + count] = values = random.integers(256, size=count, dtype=np.uint8)
        store.write(row, offset, values)
    for row, into in enumerate(found):
        store.read(row, 0, into)
    np.testing.assert_array_equal(found, expected)


def test_capacity_is_free_memory_which_returns_from_any_thread(gpu: "Gpu", driver: Driver) -> None:
    assert gpu.memory and driver["free_bytes"] - gpu.memory == 256 << 20
    size = driver["free_bytes"] // 100 * 64
    for _ in range(3):
        cycle: list[Any] = [gpu.store(Frozen(), 0, size, [])]
        with pytest.raises(HetepsError, match="Keep other processes off that GPU"):
            gpu.store(Frozen(), 0, size, [])
        with ThreadPoolExecutor(1) as pool:
            pool.submit(cycle.clear).result()
        cycle += [gpu.store(Frozen(), 0, size, []), cycle]
        del cycle
    gpu.check()


def test_a_fault_of_the_gpu_ends_the_server(gpu: "Gpu", driver: Driver) -> None:
    store, buffer = gpu.store(ADAM, 0, 64, ADAM.scalars(0)), np.zeros(64, np.uint8)
    driver["broken"] = 1
    with pytest.raises(Moved):
        store.apply(STEP, buffer, buffer)
    with pytest.raises(HetepsError, match=r"lost its shards on cuda:1: .*CUDA_ERROR_ILLEGAL_ADDRESS"):
        gpu.check()


def test_a_gpu_that_is_absent_or_full_is_refused(gpu: "Gpu", driver: Driver) -> None:
    with pytest.raises(HetepsError, match=r"cannot use cuda:2: it finds 2 GPU"):
        open_device("cuda:2", "This check")
    taken = driver["free_bytes"] - (100 << 20)
    driver["free_bytes"] -= taken
    with pytest.raises(HetepsError, match=r"only \S+ MiB of it is free"):
        open_device("cuda:1", "This check")
    driver["free_bytes"] += taken


def test_a_process_that_holds_much_ends_quietly(driver: Driver) -> None:
    program = (
        "from heteps.optimizers.plain import Frozen; from heteps.servers.stores.cuda import open_device\n"
        "store = open_device('cuda:1', 'It').store(Frozen(), 0, 500 << 20, [])"
    )
    preloaded = {**os.environ, "LD_PRELOAD": str(driver.path)}
    done = subprocess.run([sys.executable, "-c", program], env=preloaded, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
