"""One measurement of TensorFlow's ParameterServerStrategy, on a fresh cluster."""

import json
import socket
from contextlib import ExitStack
from pathlib import Path

from benchmarks.speed import processes
from benchmarks.speed.timing import Timing
from benchmarks.speed.workloads import SERVERS, WORKERS, Threads, Workload


def measure(work: Workload, seconds: float, threads: Threads, folder: Path) -> Timing:
    cluster = _cluster()
    timing = folder / "timing.json"
    with ExitStack() as stack:

        def start(role: str, index: int, *arguments: str) -> processes.Child:
            env = threads.environment() | {
                "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role, "index": index}}),
                "TF_USE_LEGACY_KERAS": "1",
                "GRPC_FAIL_FAST": "use_caller",
            }
            name = f"{role}-{index}"
            child = processes.python(f"TensorFlow's {name}", ["-m", *arguments], env, folder / f"{name}.log")
            return stack.enter_context(child)

        servers = [
            start(role, index, "benchmarks.speed.tensorflow_server")
            for role in ("ps", "worker")
            for index in range(len(cluster[role]))
        ]
        arguments = work.name, str(work.steps_per_call), str(seconds), str(timing)
        chief = start("chief", 0, "benchmarks.speed.tensorflow_chief", *arguments)
        processes.wait(chief, seconds, servers)
    return Timing.read(timing)


def _cluster() -> dict[str, list[str]]:
    """Return each role's addresses, on ports that the system picks."""
    with ExitStack() as stack:

        def address() -> str:
            holder = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            return f"127.0.0.1:{holder.getsockname()[1]}"

        counts = {"chief": 1, "ps": SERVERS, "worker": WORKERS}
        return {role: [address() for _ in range(count)] for role, count in counts.items()}
