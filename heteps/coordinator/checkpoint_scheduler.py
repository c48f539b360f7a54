"""When the job takes a checkpoint, and the coordinator's part in that. A server's `CheckpointWriter` writes it."""

from msgspec import structs

from heteps.coordinator import saved_job, shard_tasks
from heteps.coordinator.commands import Task
from heteps.coordinator.job import Job
from heteps.coordinator.quiescer import Quiescer
from heteps.protocol.messages.commands import CheckpointWritten, ResumePushes, WriteCheckpoint

_MOST_SILENCES = 3  # of trying, for a checkpoint that somebody waits for
_LAST_TRIES = 3  # at the checkpoint that ends a job
_RETRY_SECONDS = 2.0  # after a first failure. It doubles, up to the interval


class CheckpointScheduler:
    """The schedule of a job's checkpoints, which are periodic or asked for, and the tasks that begin and end one."""

    def __init__(self, job: Job, term: int, quiescer: Quiescer) -> None:
        self._job, self._term, self._quiescer = job, term, quiescer
        self._due = job.now + job.config.every
        self._model = job.model if job.checkpoints.resumed_from else -1  # of the last checkpoint
        self._collectives = len(job.collectives) if job.checkpoints.resumed_from else 0
        self._revision = job.revision
        self._content: tuple[int, ...] | None = None  # its revision, pushes and collectives
        self._failures = 0  # in a row
        self._retaining: tuple[int, int] | None = None  # the revision and model whose last checkpoint is asked for
        self._attempts = 0
        self._asked_at = 0.0
        self._concluded = 0  # the last attempt that is over, for better or worse
        self._writing: int | None = None
        self._outcome = CheckpointWritten(0, None)
        self._requests: dict[str, int] = {}  # each with the attempt that satisfies it

    @property
    def busy(self) -> bool:
        return self._writing is not None

    @property
    def written(self) -> bool:
        """Whether the writer has finished, and `conclude` is due."""
        return self._outcome.snapshot == self._writing

    @property
    def urgent(self) -> bool:
        """Whether somebody waits for a checkpoint, or a rollback to the last one would undo more than pushes."""
        job = self._job
        if job.config.folder is None:
            return False
        outdated = (self._model, self._revision) != (job.model, job.revision)
        return self._asked or outdated or job.weights_set_since(self._collectives)

    @property
    def due(self) -> bool:
        return self._job.config.folder is not None and self._job.now >= self._due

    def request(self, key: str) -> bool:
        """Ask for a checkpoint. Returns whether one that began after the first request with this key is over."""
        job = self._job
        if job.config.folder is None or job.ended is not None or job.model < 0 or job.declaring:
            return True
        if key not in self._requests:
            self._requests[key], self._asked_at, job.dirty = self._attempts + 1, job.now, True
            self._quiescer.reset()
        return self._concluded >= self._requests[key]

    def retain(self) -> bool:
        """Ask for the last checkpoint of a model that another is about to replace. Returns whether that is over."""
        job = self._job
        if self.busy:  # the one that is being written must not be taken for it
            return False
        over = self.request(f"the end of model {job.model}, in revision {job.revision}")
        self._retaining = None if over else (job.revision, job.model)
        return over

    def finish(self) -> bool:
        """Ask for the checkpoint that ends the job. Returns whether it is written, or has failed too often.

        A folder that a former leader still holds is waited for, until the job's timeout.
        """
        job = self._job
        for attempt in range(_LAST_TRIES):
            if not self.request(f"the end, after {job.membership.incarnations}, attempt {attempt}"):
                return False
            if not job.checkpoints.error:
                return True
        self._due = min(self._due, job.now + _RETRY_SECONDS)
        return not self._outcome.locked or job.now - self._asked_at > job.config.deadlines.timeout

    def failure_at_end(self) -> str | None:
        """The error of a job that has finished, and whose last checkpoint is missing."""
        job = self._job
        return job.checkpoints.error and (
            f"The script has finished, but the last checkpoint could not be written. {job.checkpoints.error} "
            f"So {job.config.folder} lacks the final weights. Mend that, and run the job again to resume it."
        )

    def hear(self, outcome: CheckpointWritten) -> None:
        self._outcome = outcome
        self._job.changed()

    def begin(self) -> Task[None]:
        job, asked = self._job, self._asked
        self._attempts += 1
        if (state := (yield from self._quiescer.quiesce())) is None:
            late = job.now - self._asked_at > _MOST_SILENCES * job.config.deadlines.silence
            if asked and (late or not job.membership.workers()):
                self._record("The shards do not agree, since a worker was lost in the middle of a push.")
            return
        self._quiescer.reset()
        self._due, self._model, self._collectives = job.now + job.config.every, job.model, len(job.collectives)
        self._revision = job.revision
        if (content := (job.revision, state.pushes, len(job.collectives))) == self._content and self._retains is None:
            self._concluded = self._attempts
            yield from shard_tasks.to_primaries(job, ResumePushes())
            return
        snapshot, saved = self._term << 32 | self._attempts, saved_job.save(job, state)
        tables, sources = [(t, state.tables[t.id].rows) for t in job.tables], shard_tasks.sources_of(job, snapshot)
        yield from shard_tasks.to_primaries(job, ResumePushes(snapshot))
        yield {
            job.leader.name: WriteCheckpoint(snapshot, saved, job.signature.variables, tables, sources, self._retains)
        }
        self._writing, self._content = snapshot, content

    def conclude(self) -> Task[None]:
        self._writing = None
        if self._retains is not None and not self._outcome.error:
            self._job.retained = sorted({*self._job.retained, self._retains})
        self._record(self._outcome.error)
        yield from shard_tasks.to_primaries(self._job, ResumePushes())

    @property
    def _retains(self) -> int | None:
        return self._job.model if self._retaining == (self._job.revision, self._job.model) else None

    @property
    def _asked(self) -> bool:
        return self._concluded < max(self._requests.values(), default=0)

    def _record(self, error: str | None) -> None:
        job = self._job
        if error and error != job.checkpoints.error:
            job.note(f"A checkpoint could not be written, and the last good one stays. {error}")
        if error:
            self._content, self._due = None, min(self._due, job.now + _RETRY_SECONDS * 2 ** min(self._failures, 30))
        self._failures = self._failures + 1 if error else 0
        job.checkpoints = structs.replace(job.checkpoints, written=job.checkpoints.written + (not error), error=error)
        self._concluded, self._retaining = self._attempts, None
