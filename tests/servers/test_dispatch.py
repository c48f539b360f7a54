"""The dispatch table has the right method for every request, and a bug in a method is reported as a bug."""

import inspect
from contextlib import closing
from typing import get_args, get_type_hints

import numpy as np
import pytest

from heteps.coordinator import coordinator
from heteps.errors import ProtocolError, ServerBug
from heteps.protocol import messages
from heteps.protocol.messages.base import Request
from heteps.protocol.messages.members import GetCluster, GetStatus
from heteps.protocol.messages.shards import Hello
from heteps.servers import dispatch
from heteps.servers.shard import shard
from heteps.transport.dial import grpc_link
from tests.support.commands import DEADLINE
from tests.support.threaded_jobs import job


def failing(error):
    def fail(*arguments, **options):
        raise error

    return fail


def test_the_table_has_one_row_for_every_request_that_the_listener_does_not_answer():
    kinds = [handler.kind for handler in dispatch._TABLE]
    assert len(kinds) == len(set(kinds)) and set(kinds) == set(messages.REQUESTS) - {Hello}
    assert len({kind.__name__ for kind in messages.REQUESTS}) == len(messages.REQUESTS)  # names are the wire's tags


@pytest.mark.parametrize("kind", dispatch.HANDLERS, ids=lambda kind: kind.__name__)
def test_each_method_is_annotated_with_the_request_of_its_row(kind):
    method = dispatch.HANDLERS[kind].call
    while method.__name__ == "<lambda>":
        method = inspect.getclosurevars(method).nonlocals["method"]
    parameters = [hint for name, hint in get_type_hints(method).items() if name != "return"]
    assert kind in [named for hint in parameters for named in get_args(hint) or [hint]]  # in a Request or a union too


@pytest.mark.parametrize("error", [KeyError("planted"), AttributeError("x" * (1 << 20)), OverflowError()], ids=type)
def test_a_bug_in_a_handler_is_logged_and_answered_as_a_bug(error, monkeypatch, caplog):
    with job() as running, closing(grpc_link("s0-0", running.first.address, DEADLINE)) as link:
        with monkeypatch.context() as patch:
            patch.setattr(coordinator, "describe", failing(error))
            for _ in range(2):
                with pytest.raises(ServerBug, match=f"failed at a GetStatus: {type(error).__name__}") as raised:
                    link.call(Request(GetStatus()))
            assert "s0" in link.call(Request(GetCluster()))
        assert link.call(Request(GetStatus())).status.state == "starting"
    words = str(raised.value)
    assert not isinstance(raised.value, ProtocolError) and "malformed" not in words and len(words) < 1000
    assert [(record.levelname, record.exc_info[1]) for record in caplog.records] == [("ERROR", error)] * 2
    assert "Traceback" in caplog.text and "in on_get_status" in caplog.text


def test_a_bug_in_a_shard_reaches_the_script_and_the_next_push_is_applied(monkeypatch, caplog):
    def script(client):
        client.declare({"w": np.zeros(4)}, learning_rate=1)
        with monkeypatch.context() as patch, pytest.raises(ServerBug, match=r"s0-0 failed at a Push: KeyError"):
            patch.setattr(shard.Shard, "_checked_sections", failing(KeyError("planted")))
            client.push({"w": np.ones(4)})
        return client.push({"w": np.ones(4)})["w"].tolist()

    with job() as running:
        assert running.run(script) == [[-1] * 4]
        assert running.report()["state"] == "finished"
    assert "has failed at a Push from w0-0" in caplog.text and "KeyError: 'planted'" in caplog.text
