"""Servers that keep a job's coordinator alive in virtual time, while a test cuts, kills and watches them."""

import itertools
from contextlib import suppress

from heteps.config.cluster import Cluster
from heteps.coordinator import record
from heteps.protocol.messages.base import Request
from heteps.protocol.messages.leases import Draw, Drawn
from heteps.servers import dispatch
from tests.support.scripted_jobs import ScriptedJob

_LOOK_SECONDS = 0.01


class _Reached(Exception):
    """The way out of the event loop, which can then run on."""


class RaftCluster(ScriptedJob):
    """A started job with `--copies 2` and no model, whose workers draw batch numbers. Each draw is one write.

    `watch` is called before any server handles a request, and many times a second.
    """

    def __init__(self, servers=3, workers=1, seed=0):
        shape = {"servers": {"s": {"replicas": servers}}, "workers": {"w": {"replicas": workers}}}
        super().__init__(Cluster.model_validate(shape), seed, timeout=600, copies=2)
        self.answered = set()  # the batch numbers that any leader has sent
        self.watch = lambda: None
        self.on_request = lambda server, request: self.watch()
        self._apart, self._held, self._streams = set(), [], itertools.count(1)
        self.start_servers()
        for name in self.cluster.worker_members:
            self.worker(name, _draw)
        self.run_for(1)

    def election(self, name):
        return self.members.nodes[name].election

    def context(self, name):
        return self.members.nodes[name].client.context()

    def running(self):
        return [name for name, server in self.servers.items() if server.process.name in self.network.listeners]

    def leaders(self):
        """Each running server that takes itself for the leader, with its term."""
        return {name: self.election(name).voter.term for name in self.running() if self.election(name).leader}

    def voters(self, name):
        """The instance ids of the voters, as one server has them."""
        return set(record.VOTERS.get(self.election(name).state.entries) or ())

    def cut_off(self, *addresses):
        """Split the network in two, in place of any split before. With no addresses it is whole again."""
        self._apart, held, self._held = set(addresses), self._held, []
        for release in held:
            self.at(0.0, release)

    def write(self, server):
        """Ask a server for one write. Returns its stream's number, and a list that will hold the answer."""
        stream, answers = next(self._streams), []
        request = Request(Draw(stream, 0), self.workers[0].session.client.context())
        dispatch.handle(self.members.nodes[server], request, answers.append)
        return stream, answers

    def holders(self, stream):
        """The running servers that have a write."""
        return {name for name in self.running() if stream in record.job_from(self.election(name).state.entries).streams}

    def run_for(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end, seconds + 1)

    def run_until(self, condition, within):
        """Returns the seconds that it has taken."""
        start = self.now

        def look():
            self.watch()
            if condition():
                raise _Reached
            assert self.now - start < within, f"It has not happened in {within} s."
            self.at(_LOOK_SECONDS, look)

        self.at(0.0, look)
        with suppress(_Reached):
            self.loop.run()
        return self.now - start

    def holds(self, sender, receiver, release):
        if apart := (sender in self._apart) != (receiver in self._apart):
            self._held.append(release)
        return apart

    def on_answer(self, answer):
        if isinstance(answer, Drawn):
            self.answered.add(answer.batch)


def _draw(worker):
    for sequence in itertools.count():
        worker.batches.append((yield from worker.protocol.draw(0, sequence)))
        yield 0.2
