from contextlib import ExitStack, contextmanager

import pytest

import heteps
from heteps.config.address import Address
from heteps.config.cluster import Cluster
from heteps.config.deadlines import Deadlines
from heteps.config.job import JobConfig
from heteps.servers.server import Server, ServerOptions


@contextmanager
def job(shares, mode="auto", **settings):
    """A strategy that is the only worker of servers with these shares, and the first of those servers."""
    here = Address("127.0.0.1", 0)
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        policy = JobConfig(Cluster.of(len(shares)), Deadlines(120))._replace(**settings)
        first = stack.enter_context(Server(here, 120, policy, ServerOptions(share=shares[0])))
        for share in shares[1:]:
            stack.enter_context(Server(here, 120, [first.address], ServerOptions(share=share)))
        patch.setenv("HETEPS_ADDRESS", str(first.address))
        strategy = heteps.Strategy(mode)
        patch.undo()
        stack.callback(strategy._connection.close)
        yield strategy, first


@pytest.fixture(scope="package")
def one_server():
    with job([1]) as running:
        yield running


@pytest.fixture(scope="package")
def three_servers():
    with job([4, 2, 1]) as running:
        yield running


@pytest.fixture
def strategy(one_server):
    return one_server[0]


@pytest.fixture
def in_mode(three_servers, monkeypatch):
    """Makes further strategies for the same worker."""
    monkeypatch.setenv("HETEPS_ADDRESS", str(three_servers[1].address))
    yield heteps.Strategy
    assert all(server.bytes for server in three_servers[1].status().servers if server.reason)
