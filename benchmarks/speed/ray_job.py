"""One measurement of Ray actors on each workload. They share a cluster, which is slow to start."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed import isolation, processes


def measure(names: Sequence[str], seconds: float) -> dict[str, float]:
    """Steps a second, by workload."""
    isolation.require()
    with TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as temporary:
        folder, results = Path(temporary), Path(temporary, "results.json")
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # with this in its home, Ray asks no cloud what it is
        env = os.environ | {
            "HOME": temporary,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, it then uses loopback and seeks no other address
        }
        arguments = ["-m", "benchmarks.speed.ray_members", str(seconds), str(results), *names]
        with processes.python("Ray's driver", arguments, env, folder / "driver.log") as driver:
            processes.wait(driver, len(names) * seconds)
        return dict(json.loads(results.read_text()))
