"""A job's status as Prometheus metrics. Scrapers have no token, so they get figures and names, and nothing else."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from heteps.protocol.status import ServerStatus, Status, TableStatus, WorkerStatus

_UP = ("joined", "draining")


class _Figure(NamedTuple):
    """One metric's value for the job, a member or a table. None means that it is not known."""

    name: str
    meaning: str
    value: float | Mapping[str, float | None] | None
    label: str | None = None  # what the keys are, if the value is a mapping


class Collector:
    """A collector for prometheus_client. `source` gives the job's status, or None if this process does not have it."""

    def __init__(self, source: Callable[[], Status | None]) -> None:
        self._source = source

    def collect(self) -> Iterator[Metric]:
        status = self._source()
        yield GaugeMetricFamily("heteps_reporting", "Whether the job's metrics are here now.", status is not None)
        if status is None:
            return
        subjects: list[tuple[str, dict[str, str], list[_Figure]]] = [("heteps", {}, _of_job(status))]
        subjects += [("heteps_worker", {"worker": each.name}, _of_worker(each)) for each in status.workers]
        subjects += [("heteps_server", {"server": each.name}, _of_server(each)) for each in status.servers]
        subjects += [("heteps_table", {"table": each.name}, _of_table(each)) for each in status.tables]
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for prefix, labels, figures in subjects:
            for figure in figures:
                name, value = f"{prefix}_{figure.name}", figure.value
                if name not in families:
                    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                    families[name] = kind(name, figure.meaning, labels=[*labels, *filter(None, [figure.label])])
                for key, number in value.items() if isinstance(value, Mapping) else [("", value)]:
                    if number is not None:
                        families[name].add_metric([*labels.values(), *([key] if figure.label else [])], number)
        yield from (family for family in families.values() if family.samples)


def _of_job(job: Status) -> list[_Figure]:
    epoch = job.epochs[-1] if job.epochs else None
    logs = next((each.logs for each in reversed(job.epochs) if each.logs), {})
    numbers = {name: value for name, value in logs.items() if isinstance(value, int | float)}
    bottleneck = {job.bottleneck.kind: 1} if job.bottleneck else {}
    return [
        _Figure("job_state", "1 for the state that the job is in.", {job.state: 1}, "state"),
        _Figure("job_seconds", "Since the job started.", job.seconds),
        _Figure("bottleneck", "1 for what holds the job back.", bottleneck, "kind"),
        _Figure("speedup", "Its examples a second, over those of its fastest worker alone.", job.speedup),
        _Figure("epoch", "The current epoch, from 1.", epoch.epoch if epoch else None),
        _Figure("epoch_examples", "Applied in the current epoch.", epoch.examples if epoch else None),
        _Figure("epoch_log", "The logs of the last finished epoch.", numbers, "name"),
        _Figure("copies", "How many servers hold each shard.", job.copies),
        _Figure("events_total", "Faults, joins and moves.", job.events[-1].number if job.events else 0),
        _Figure("refused_pushes_total", "Pushes that were refused.", job.refused, "reason"),
        _Figure("lost_updates_total", "Always 0, since what a rollback undoes is trained again.", job.lost_updates),
        _Figure("rollbacks_total", "Returns to a checkpoint.", job.checkpoints.rollbacks if job.checkpoints else None),
        _Figure("checkpoints_total", "Checkpoints written.", job.checkpoints.written if job.checkpoints else None),
    ]


def _of_worker(worker: WorkerStatus) -> list[_Figure]:
    return [
        _Figure("up", "Whether it is in the job now.", worker.state in _UP),
        _Figure("batch_size", "In examples.", worker.batch_size),
        _Figure("examples_total", "Examples applied.", worker.examples),
        _Figure("pushes_total", "Pushes applied.", worker.pushes),
        _Figure("staleness_total", "The sum over its pushes.", round(worker.staleness_mean * worker.pushes, 4)),
        _Figure("seconds_total", "Its time since its first push.", worker.seconds, "phase"),
    ]


def _of_server(server: ServerStatus) -> list[_Figure]:
    return [
        _Figure("up", "Whether it is in the job now.", server.state in _UP),
        _Figure("held_bytes", "Weights, optimizer state and copies.", server.bytes),
        _Figure("table_bytes", "Rows of embedding tables.", server.table_bytes),
        _Figure("received_bytes_total", "In the requests that it has answered.", server.received_bytes),
        _Figure("sent_bytes_total", "In its replies.", server.sent_bytes),
        _Figure("busy_seconds_total", "With a request in hand.", server.busy_seconds),
    ]


def _of_table(table: TableStatus) -> list[_Figure]:
    return [_Figure(name, "Of an embedding table.", getattr(table, name)) for name in ("rows", "bytes")]
