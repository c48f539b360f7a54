from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest

from heteps import Client
from tests.processes.commands import Commands


@pytest.fixture
def commands(tmp_path: Path) -> Iterator[Commands]:
    started = Commands(tmp_path)
    yield started
    started.kill()


@pytest.fixture(scope="session")
def compiled() -> None:
    """Kernels in Numba's cache, so that compiling them cannot outlast a short timeout."""
    with Client() as client:
        client.declare({"w": np.zeros(4)})
        client.push({"w": np.ones(4)})
