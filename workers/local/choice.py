"""A worker's part in the choice of a mode: measuring its links and its step, and telling the user the result."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from heteps.protocol.effects import Coroutine
from heteps.protocol.messages.local import ChooseMode, Chosen, Measurement
from heteps.protocol.messages.training import Mode
from heteps.workers.worker import Worker

TRIAL_STEPS = 3  # the shortest counts, since the first may include compiling


class Requirement(NamedTuple):
    """The one mode that suits a script, and the words that follow "since" in the line that says so."""

    mode: Chosen
    because: str = ""


def choose(
    worker: Worker,
    asked: Mode,
    size: int,
    required: Requirement | None = None,
    time_step: Callable[[], Coroutine[float]] | None = None,
) -> Coroutine[Mode]:
    """The mode to declare a model of `size` exchanged bytes with. Every worker calls this just before it declares.

    In local mode the links are measured all the same, for placement. `time_step` makes trial steps and undoes them.
    """
    if asked.name not in ("auto", "local"):
        return asked
    if asked.name == "local":
        required = Requirement("local")
    elif asked.correction != "full" and not required:
        required = Requirement("async", f'the script has set correction="{asked.correction}"')
    yield from worker.flush()
    choice = yield from worker.choose(ChooseMode(worker.collectives))
    if choice.mode is None:
        links = dict((yield from worker.links.measure()))
        seconds = (yield from time_step()) if time_step and links and asked.name == "auto" else 0.0
        measurement = Measurement(size, links, seconds, *required or ())
        choice = yield from worker.choose(ChooseMode(worker.collectives, measurement))
    if asked.name == "auto":
        worker.announce(choice.reason)
    # A checkpoint of another mode than the script needs is refused when the model is declared.
    mode = required.mode if required and required.mode == "local" else choice.mode
    may_round = mode == "local" and worker.exchange.compression != "none" and worker.session.position.world_size > 1
    worker.exchange.rounds = may_round and any(not link.loopback for link in worker.links.speeds.values())
    return structs.replace(asked, name=mode)
