"""A job's own part of a checkpoint: how far its script has come, and the shards' state without their bytes.

Users store checkpoints. Before a change to `SavedJob`, or to a struct inside it, that an older one could not be
decoded under, raise VERSION and add a migration.
"""

from typing import Any

import msgspec
from msgspec import Struct, msgpack

from heteps.coordinator.collective_log import CollectiveLog, Run
from heteps.coordinator.collectives import is_scripts_barrier
from heteps.coordinator.job import Job, Rollback
from heteps.coordinator.leases.stream import BatchStream
from heteps.coordinator.leases.table import EpochRecord
from heteps.errors import HetepsError
from heteps.optimizers.staleness import FIRST_MEMORY_LAGS
from heteps.protocol.messages.commands import ShardState
from heteps.protocol.messages.training import EpochSignature

VERSION = 3
_FIXED_MEMORY_LAGS = 10


class SavedJob(Struct):
    """The content of a checkpoint's state.msgpack."""

    version: int
    lineage: str
    model: int
    runs: list[Run]
    epochs: list[EpochRecord]
    streams: list[tuple[int, int]]  # each with its next batch
    shard: ShardState
    seed: int | None = None
    retained: list[int] = []

    @property
    def collectives(self) -> CollectiveLog:
        return CollectiveLog(self.runs)


def save(job: Job, shard: ShardState) -> bytes:
    epochs, streams = [each.record for each in job.epochs], sorted((n, s.next) for n, s in job.streams.items())
    if streams and _before_first_step(job, shard):
        streams.pop()  # so that epoch starts afresh
    runs = job.collectives.runs
    return msgpack.encode(
        SavedJob(VERSION, job.lineage, job.model, runs, epochs, streams, shard, job.seed, job.retained)
    )


def load(name: str, content: bytes) -> SavedJob:
    try:
        plain = msgpack.decode(content, type=dict[str, Any])
        if plain.get("version") not in range(1, VERSION + 1):
            raise HetepsError(f"{name} was written by a later heteps. Install that release, or give another folder.")
        for clock in plain["shard"].get("clocks", ()):  # one without the key had a fixed extra memory
            clock.setdefault("grown", (_FIXED_MEMORY_LAGS - FIRST_MEMORY_LAGS) * clock["lag"])
        for migrate in (_from_version_1, _from_version_2)[plain["version"] - 1 :]:
            plain = migrate(plain)
        return msgspec.convert(plain, SavedJob)
    except (msgspec.DecodeError, KeyError, TypeError, AttributeError) as error:
        raise HetepsError(f"{name} holds no job that heteps can resume ({error}). Give another folder.") from None


def resume(job: Job, name: str, content: bytes) -> None:
    """Make a new job the continuation of a checkpoint. Its workers replay the collectives that are in there."""
    saved = load(name, content)
    job.lineage, job.seed = saved.lineage, job.seed if saved.seed is None else saved.seed
    job.checkpoints.resumed_from, job.membership.resumed, job.rollback = name, True, Rollback()
    rewind(job, saved, earlier_run=name)
    job.note(f"The job resumes from {name}.")


def rewind(job: Job, saved: SavedJob, earlier_run: str | None) -> None:
    """Set a job's progress to a checkpoint's. `earlier_run` is that checkpoint's name, if another run wrote it."""
    job.pushes, job.retained = saved.shard.pushes, saved.retained
    job.streams = {number: BatchStream(following, {}) for number, following in saved.streams}
    if earlier_run:
        for _, collective in saved.collectives.stored():
            collective.checkpoint = earlier_run
        for epoch in saved.epochs:
            epoch.started, epoch.ended = 0.0, None if epoch.ended is None else epoch.ended - epoch.started
    job.restore(saved.model, saved.runs, saved.epochs)
    if saved.streams and _in_mid_epoch(saved):  # each worker had drawn a batch
        job.doubt_last_batches(saved.shard.tallies.values())


def progress(saved: SavedJob) -> str:
    """In words, how far a checkpoint's model had been trained."""
    steps = sum(clock.iterations + -(-clock.examples // clock.reference) for clock in saved.shard.clocks[:1])
    epoch = next((each for each in reversed(saved.epochs) if each.collective > saved.model), None)
    signature = epoch and saved.collectives[epoch.collective].signature
    if not (epoch and isinstance(signature, EpochSignature)):
        return f"step {steps:,}" if steps else "step 0, before any training"
    of = f" of {signature.epochs}" if signature.epochs else ""
    return f"step {steps:,}, {'at the end of' if epoch.result else 'in'} epoch {signature.epoch + 1}{of}"


def _before_first_step(job: Job, shard: ShardState) -> bool:
    """Whether a custom loop has drawn only the batches of the step that declared its model, and applied none."""
    stream = job.streams[number := max(job.streams)]
    untrained = not any(clock.iterations or clock.examples for clock in shard.clocks)
    return untrained and job.model >= number and not any(sequence for sequence, _ in stream.drawn.values())


def _in_mid_epoch(saved: SavedJob) -> bool:
    """Whether the script has passed no barrier since a custom loop began its last epoch."""
    return not any(is_scripts_barrier(later.signature) for _, later in saved.collectives.stored(saved.streams[-1][0]))


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has other names, and keeps a model's mode and the script's values flat among its `terms`."""
    for call in saved["calls"]:
        terms, opening = call["terms"], call["opening"]
        if call["kind"] == "declare":
            mode = {"name" if key == "mode" else key: terms.pop(key) for key in _MODE_KEYS if key in terms}
            own = {key: terms.pop(key) for key in _MODEL_KEYS if key in terms}
            terms = own | {"mode": mode, "script": terms}
        chief = {_PAYLOAD_KEYS.get(key, key): value for key, value in opening["offer"].items()}
        call["signature"], call["chief_task"] = terms | {"type": _SIGNATURES[call["kind"]]}, call["duty"]
        call["broadcast"] = opening | {"chief": chief, "epoch": opening.get("pass", 0)}
    epochs = [epoch | {"collective": epoch["call"]} for epoch in saved["passes"]]
    return saved | {"collectives": saved["calls"], "epochs": epochs}


def _from_version_2(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 2 has no runs. It lists the order of every epoch, and its epochs take more collectives."""
    for collective in saved["collectives"]:
        if mark := {"EpochSignature": "listed", "ModelSignature": "separate"}.get(collective["signature"]["type"]):
            collective["broadcast"]["chief"][mark] = True
        elif "fingerprint" in collective["broadcast"]["chief"]:  # in which a PyTorch or JAX loop agrees on an order
            collective["broadcast"]["chief"]["listed"] = True
    return saved | {"runs": [[number, 1, [each], number] for number, each in enumerate(saved["collectives"])]}


_SIGNATURES = {"declare": "ModelSignature", "pass": "EpochSignature", "share": "BarrierSignature"}
_MODE_KEYS = ("mode", "correction", "max_staleness")
_MODEL_KEYS = ("variables", "reference", "batches", "custom_loop")
_PAYLOAD_KEYS = {"raw": "steps", "order": "fingerprint", "add": "sums"}
