"""The status of a job: what `heteps status` shows, and what `--report` stores.

Users keep these as JSON, so a field may be added but never changed. A field with a default may be missing from the
report of an earlier release, and unknown fields are ignored. Bounds are checked whenever a status is decoded.
"""

import json
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

FORMAT = 1
PHASES = ("input", "compute", "exchange", "waiting", "other")  # what a worker spends its time on
STEP_PHASES = PHASES[:3]
LARGEST = 1e100  # so that no sum or product of a report's figures overflows

Amount = Annotated[float, Meta(ge=0, le=LARGEST)]
Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]

_EVEN = 0.995  # a speed-up above this is shown as 1.0 or more
_USUAL_ALONE = 0.8  # a speed-up above this is no fault in a job with one worker, which cannot reach 1

_OMITTED_IF_NONE = ("history", "table_share")
_OMITTED_IF_UNPLANNED = ("weight_bytes", "buffer_bytes", "memory", "gpu_memory", "bandwidth", "reason")


class ServerPlacement(Struct, kw_only=True):
    """A server's part of the plan, and the reason for its size."""

    name: str
    bytes: Count  # weights and optimizer state
    weight_bytes: Count = 0
    buffer_bytes: Count = 0
    memory: Count = 0
    device: str = "cpu"
    gpu_memory: Count | None = None
    bandwidth: Amount | None = None  # bits a second
    reason: str = ""  # empty for a server that the plan does not include
    table_share: Amount | None = None  # its fraction of the keys, if the model has embedding tables


class Traffic(Struct):
    """The bytes a second that a server receives and sends."""

    received: Count | Amount
    sent: Count | Amount


class PlannedServer(ServerPlacement, kw_only=True):
    """A server under a whole plan. Its `bytes` include the backups that it holds."""

    copy_on: str | None = None  # the server that has the backup of its shard


class ServerStatus(PlannedServer, kw_only=True):
    """A server of a job. Its `bytes` are those that it reports holding, backups included, and not the planned ones."""

    pid: Count | None = None
    host: str | None = None
    state: str = ""
    address: str | None = None
    table_bytes: Count = 0
    received_bytes: Count = 0
    sent_bytes: Count = 0
    busy_seconds: Amount = 0.0
    traffic: Traffic | None = None
    load: Amount | None = None  # the fraction of the time in which it is handling a request
    queue: Amount | None = None  # the mean number of requests that it is handling


class WorkerBatch(Struct, kw_only=True):
    """A worker and its batch size."""

    name: str
    batch_size: Count | None = None


class WorkerStatus(WorkerBatch, kw_only=True):
    """A worker of a job. Staleness is counted in reference batches."""

    pid: Count | None = None
    host: str | None = None
    state: str = ""
    outdated: bool = False  # a rollback has undone a part of its script, which is needed again
    rank: Count | None = None
    devices: dict[str, list[str]] | None = None  # ids, by kind
    links: dict[str, str] = {}  # the kind of its link to each server
    logs: dict[str, Any] = {}
    examples: Count
    pushes: Count
    staleness_mean: Amount
    staleness_max: Amount
    refused: dict[str, Count] = {}  # pushes, by reason
    rate: Amount | None = None  # examples a second
    slowdown: Amount | None = None  # if it is far slower than the typical worker: by what factor, for each example
    time: dict[str, Amount | None] | None = None  # fractions, by phase. Only Keras's `fit` can measure "input"
    seconds: dict[str, Amount | None] = {}  # totals, by phase

    def share(self, phase: str) -> float:
        """The fraction of its time that goes to a phase, or 0 if that is not known."""
        return (self.time or {}).get(phase) or 0.0


class TableStatus(Struct):
    """The size of an embedding table."""

    name: str
    rows: Count
    bytes: Count


class EpochStatus(Struct, kw_only=True):
    """The progress of one epoch."""

    epoch: Count  # from 1
    epochs: Count | None = None
    examples: Count  # that every shard has applied
    examples_by_shard: list[Count] = []
    size: Count | None = None  # in examples, once that is known
    inexact_examples: Count = 0  # that a fault has kept from being trained exactly once
    settled: bool = False  # whether it is over
    started: Amount | None = None  # 0 if that was before the job resumed
    seconds: Amount
    logs: dict[str, Any] = {}

    def log(self, name: str) -> float | None:
        """The logged value of that name, unless it is missing, not finite, or several numbers."""
        value = self.logs.get(name)
        return float(value) if isinstance(value, int | float) and abs(value) <= LARGEST else None


class JobEvent(Struct):
    """A fault, or what the job did about one."""

    number: Count
    seconds: Amount
    text: str


class WorkerHistory(Struct):
    """A worker's examples and mean staleness in each interval. One with no name sums all unlisted workers."""

    name: str | None
    examples: list[Amount]
    staleness: list[Amount | None]


class History(Struct):
    """A job's time series, in intervals of equal length."""

    interval: Annotated[float, Meta(ge=1e-3, le=LARGEST)]  # seconds
    loss: list[float | None]
    workers: list[WorkerHistory]
    states: dict[str, list[tuple[Amount, str]]]  # by member: when it entered each state


class Bottleneck(Struct, kw_only=True):
    """What holds a job back, with advice."""

    kind: str = ""
    text: str
    remedy: str | None = None  # if the job is slower than its fastest worker alone: the first thing to try


class Checkpoints(Struct):
    """A summary of a job's checkpoints."""

    folder: str | None = None
    written: Count = 0
    error: str | None = None  # of the last attempt
    resumed_from: str | None = None
    rollbacks: Count = 0  # how often the running job has gone back to one
    undone_updates: Count = 0  # the pushes that those have undone, and that were trained again


class Status(Struct, kw_only=True):
    """A job at one moment. A report is the last status of a job."""

    format: int = FORMAT
    name: str
    state: str  # starting, running, finished or failed
    error: str | None = None
    waiting_for: str | None = None
    seconds: Amount
    plan: Count = 0  # its version
    reference_batch: Count | None = None
    mode: str = "async"
    mode_reason: str | None = None  # the sentence in which auto mode says why it chose that
    coordinator: str | None = None
    copies: Count = 1
    servers: list[ServerStatus]
    workers: list[WorkerStatus]
    tables: list[TableStatus] = []
    epochs: list[EpochStatus]
    refused: dict[str, Count] = {}  # pushes, by reason
    inexact_examples: Count = 0  # those of all epochs, and a batch for each worker that was lost with no lease
    lost_updates: Count = 0  # only in reports of earlier releases, which restored one shard and kept the others
    checkpoints: Checkpoints | None = None
    events: list[JobEvent] = []
    speedup: Amount | None = None  # its examples a second, over those of its fastest worker alone
    bottleneck: Bottleneck | None = None
    history: History | None = None  # only on request, since it is large

    @property
    def ended(self) -> bool:
        return self.state in ("finished", "failed")

    @property
    def lone(self) -> bool:
        """Whether the job has only one worker."""
        return len(self._present) == 1

    @property
    def shares_cores(self) -> bool:
        """Whether several workers compute on the processor of one machine."""
        hosts = [worker.host for worker in self._present if worker.host and not worker.devices]
        return len(set(hosts)) < len(hosts)

    @property
    def slower_than_alone(self) -> bool:
        """Whether the speed-up is low enough for a warning."""
        return self.speedup is not None and self.speedup <= (_USUAL_ALONE if self.lone else _EVEN)

    @property
    def _present(self) -> list[WorkerStatus]:
        """The workers that the figures cover: those that are here now or, once the job has ended, all."""
        return [worker for worker in self.workers if self.ended or worker.state not in ("lost", "left")]


class PlanPreview(Struct, kw_only=True):
    """The plan that a job would start with, as `heteps plan` shows it."""

    format: int = FORMAT
    name: str
    reference_batch: Count
    servers: list[PlannedServer]
    workers: list[WorkerBatch]


def to_dict(content: Struct) -> dict[str, Any]:
    """The dicts and lists that users get. `msgspec.convert` turns them back."""
    plain: dict[str, Any] = json.loads(json.dumps(content, default=_fields))
    return plain


def to_json(content: Struct, indent: int | None = 2) -> str:
    """Strict JSON, in which a loss of NaN is null."""
    return json.dumps(json.loads(json.dumps(content, default=_fields), parse_constant=lambda _: None), indent=indent)


def _fields(content: Struct) -> dict[str, Any]:
    fields = structs.asdict(content)
    omitted = [name for name in _OMITTED_IF_NONE if fields.get(name) is None]
    if isinstance(content, ServerStatus) and not content.reason:
        omitted += _OMITTED_IF_UNPLANNED
    return {name: value for name, value in fields.items() if name not in omitted}
