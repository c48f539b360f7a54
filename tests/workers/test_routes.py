"""A routing table that several coroutines share, as the lanes of local mode do."""

from unittest import mock

import pytest

from heteps.config.deadlines import Deadlines
from heteps.errors import Moved
from heteps.protocol.messages.base import Failure
from heteps.protocol.messages.members import ShardAddress
from heteps.workers.routes import Routes


def test_a_request_is_given_up_if_another_coroutine_hears_of_a_new_plan_while_it_is_being_sent():
    session = mock.Mock()
    session.client.deadlines, session.client.awake = Deadlines(60), lambda: 0.0
    routes = Routes(session)

    def hear_of(plan):
        def ask(message):
            yield from ()
            return mock.Mock(plan=plan, model=-1, shards=[ShardAddress("s-0", "127.0.0.1:1", [(0, 4)], [])])

        session.ask = ask
        list(routes.refresh())

    hear_of(1)
    sending = routes.send({0: mock.Mock()})
    next(sending)
    hear_of(2)
    next(sending)
    with pytest.raises(Moved):
        sending.send([Failure.of(Moved("A request is for plan 1; the plan here is 2."))])
