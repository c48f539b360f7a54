"""The training loop of local mode."""

import math
from contextlib import suppress

from heteps.errors import Fenced, HetepsError
from heteps.protocol.effects import Coroutine
from heteps.protocol.messages.base import Range
from heteps.protocol.messages.leases import EpochResult, Lease, RequestLease
from heteps.protocol.messages.training import EpochSignature, Payload
from heteps.workers.exchange import Update
from heteps.workers.leases import Batch, Epoch
from heteps.workers.local.exchange import LocalExchange
from heteps.workers.trainer import Learner, Trainer
from heteps.workers.worker import Worker

_MARGIN = 3  # a lease is asked for so many times earlier than its answer has lately needed


class LocalTrainer(Trainer):
    """A trainer whose learner applies each step to a replica itself. It waits only at an epoch's end, or after a fault.

    It asks for the next lease while it works on the last, and keeps each until every shard has its steps. Once it gets
    an empty one it flushes, and asks again with nothing held, as a worker in async mode does.
    """

    def __init__(self, worker: Worker, learner: Learner, local: LocalExchange, iterations: int = 0) -> None:
        super().__init__(worker, learner, iterations)
        self._local, self._ahead = local, worker.prefetch
        self.lookahead = 0  # the batches that its learner loads ahead, and so wants to find in `upcoming`

    def open_epoch(self, signature: EpochSignature, seed: int, payload: Payload | None = None) -> Coroutine[Epoch]:
        with suppress(HetepsError):  # of an epoch that the script has broken out of
            yield from self._discard_prefetched()
        epoch = yield from super().open_epoch(signature, seed, payload)
        if not epoch.opened.called_off:
            self._local.begin_epoch()
        return epoch

    def next_batch(self, epoch: Epoch) -> Coroutine[Batch | None]:
        client, local = self._session.client, self._local
        epoch.time_step(client.now())
        local.stopping = epoch.stop
        while True:
            # A request that is on its way must not be repeated under a new incarnation, or come after later news.
            if local.fenced or epoch.incarnation != client.incarnation or epoch.has_news:
                yield from self._discard_prefetched()
            if local.disturbed:
                yield from local.recover()
            elif epoch.incarnation != client.incarnation:  # the coordinator waits for what it has trained
                epoch.forfeit(client.incarnation)
                yield from local.flush()
            elif epoch.rest and not epoch.has_news:
                return (yield from self._take_batch(epoch))
            elif (yield from self._next_lease(epoch)):
                return None

    def upcoming(self, epoch: Epoch) -> list[Range]:
        """The positions that this worker is to train next, as far as it has leased them. A fault may change that."""
        lease = self._ahead.answer
        return [each for each in (epoch.rest, lease.range if isinstance(lease, Lease) else None) if each]

    def _take_batch(self, epoch: Epoch) -> Coroutine[Batch]:
        """Of a file, whose end is not known, it asks only whether to go on."""
        ahead, rest, of_file = self._ahead, epoch.rest, bool(epoch.signature.unit)
        size, seconds = epoch.signature.examples, epoch.step_seconds
        epoch.counted = self._local.progress.position
        if size and rest:  # the estimate may run ahead, but the job cannot have trained what this worker holds
            epoch.counted = min(epoch.counted, size - (rest[1] - rest[0]))
        batch = epoch.batch(self._session.client.now())
        if of_file and ahead.ready:
            with suppress(Fenced):  # the lanes find that out too
                if isinstance(lease := (yield from ahead.take()), Lease) and lease.give_up:
                    epoch.give_up()
        elif ahead.request is None and seconds and rest:
            steps = math.ceil((rest[1] - rest[0]) / batch.size)
            if epoch.is_due if of_file else (steps - 1 - self.lookahead) * seconds <= _MARGIN * ahead.seconds:
                request = self._request(epoch)
                request.held, request.queued = [*request.held, rest], 0 if of_file else steps
                least = math.ceil(_MARGIN * ahead.seconds / seconds) + 2 * self.lookahead
                request.batches = 0 if of_file else max(request.batches, least)
                ahead.start(request)
        return batch

    def _next_lease(self, epoch: Epoch) -> Coroutine[bool]:
        """Take the lease that was asked for, or ask for one. Returns whether the epoch is over."""
        if epoch.signature.unit:
            yield from self._discard_prefetched()
        request = self._ahead.request or self._request(epoch)
        assert isinstance(request, RequestLease)
        try:
            answer = yield from self._ahead.take() if self._ahead.request else self._worker.lease(request)
        except Fenced:
            epoch.retract(request)
            yield from self._exchange.rejoin()
            return False
        self._step_seconds = epoch.step_seconds
        if isinstance(answer, EpochResult):
            self._finish(epoch, answer)
            return True
        epoch.accept(answer)
        self._local.progress.raise_to(answer.counted)
        if not epoch.rest:
            yield from self._local.flush(before_pull=True)
        elif self._outdated:
            yield from self._pull()
        return False

    def _request(self, epoch: Epoch) -> RequestLease:
        request = epoch.next_request()
        request.held, request.reach = self._local.held, self._learner.reach()
        return request

    def _discard_prefetched(self) -> Coroutine[None]:
        """The job finds out at the epoch's end that nobody has trained that lease, and leases it again."""
        if self._ahead.request:
            with suppress(Fenced):
                yield from self._ahead.take()

    def _push(self, update: Update, batch: Batch) -> Coroutine[None]:
        self._exchange.note_finite(update)
        return self._local.after_step(update, batch)

    def _pull(self) -> Coroutine[None]:
        self._outdated = False
        return self._local.pull()
