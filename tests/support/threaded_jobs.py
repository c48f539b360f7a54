"""A job inside the test's process: real servers and links, with clients in threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from heteps import Client
from heteps.config.address import LOOPBACK, Address
from heteps.config.cluster import Cluster
from heteps.config.deadlines import Deadlines
from heteps.config.job import JobConfig
from heteps.protocol.status import to_dict
from heteps.servers.server import Server, ServerOptions
from heteps.transport.threads import DaemonExecutor
from heteps.workers import randomness
from tests.support.commands import DEADLINE

T = TypeVar("T")

ANY_PORT = Address(LOOPBACK, 0)


class Job:
    def __init__(self, first: Server, workers: Sequence[str]) -> None:
        self.first = first
        self._workers = workers

    def start(self, script: Callable[[Client], T], name: str | None = None) -> Future[T]:
        def work() -> T:
            with Client(str(self.first.address), name=name, timeout=DEADLINE) as client:
                return script(client)

        return DaemonExecutor().submit(work)

    def run(self, script: Callable[[Client], T]) -> list[T]:
        """What `script` returns on each worker, by rank."""
        return [future.result(DEADLINE) for future in [self.start(script, name) for name in self._workers]]

    def errors(self, script: Callable[[Client], object]) -> list[BaseException | None]:
        return [future.exception(DEADLINE) for future in [self.start(script, name) for name in self._workers]]

    def report(self) -> dict[str, Any]:
        """The last status of a job that has ended well."""
        assert self.first.wait(DEADLINE)
        return with_bytes(to_dict(self.first.status()))


def with_bytes(status: dict[str, Any]) -> dict[str, Any]:
    assert all(server["bytes"] > 0 for server in status["servers"]), status["servers"]
    return status


@contextmanager
def job(shares: Sequence[int] = (1,), batches: Sequence[int | None] = (None,), **server: Any) -> Iterator[Job]:
    """A server for each share, and room for a worker for each batch size."""
    cluster = Cluster.model_validate(
        {
            "servers": {f"s{index}": {"share": share, **server} for index, share in enumerate(shares)},
            "workers": {f"w{index}": {"batch_size": size} for index, size in enumerate(batches)},
        }
    )
    with ExitStack() as stack:
        # Workers in threads put back each other's states of the global generators, which would reach later tests.
        stack.callback(randomness.restore, randomness.states())
        first = stack.enter_context(
            Server(ANY_PORT, DEADLINE, JobConfig(cluster, Deadlines(DEADLINE)), ServerOptions("s0-0"))
        )
        for name in list(cluster.server_members)[1:]:
            stack.enter_context(Server(ANY_PORT, DEADLINE, [first.address], ServerOptions(name)))
        yield Job(first, list(cluster.worker_members))
