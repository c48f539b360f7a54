"""A job as `heteps status` and `--report` show it. Users store this: keys may be added, and never changed."""

from collections import Counter

from heteps.coordinator.job import Job
from heteps.coordinator.ledger import Ledger
from heteps.coordinator.membership import Member
from heteps.message import Header

FORMAT = 1


def describe(job: Job, ended: float | None, failure: str | None, missing: str | None, epochs_from: int) -> Header:
    members = job.membership
    servers, workers = members.of("server"), members.of("worker")
    planned = {placement.capacity.name: placement.summary() for placement in job.plan.placements}
    sizes = {} if job.plan.terms.get("custom_loop") else job.batch_sizes  # whose batches heteps does not size
    state = "failed" if failure else "finished" if ended is not None else "starting" if missing else "running"
    now = job.now if ended is None else ended
    return {
        "format": FORMAT,
        "name": job.cluster.name,
        "state": state,
        "error": failure,
        "waiting_for": missing,
        "seconds": round(now, 3),
        "plan": job.plan.version,
        "reference_batch": job.plan.reference if sizes else None,
        "mode": job.plan.terms.get("mode", "async"),
        "servers": [
            {
                **_member(server),
                "address": server.joined["address"],
                **planned.get(server.name, {}),
                "bytes": server.statistics.get("bytes", 0),  # as the server counts them, not as planned
            }
            for server in servers
        ],
        "workers": [
            {
                **_member(worker),
                "rank": members.ranks.get(worker.name),
                "batch_size": sizes.get(worker.name),
                "links": worker.statistics.get("links", {}),
                "logs": worker.statistics.get("logs", {}),
                **_pushes(worker.name, servers),
            }
            for worker in workers
        ],
        "epochs": [_epoch(ledger, servers, now) for ledger in job.passes[epochs_from:]],
        "refused": {
            "stale": 0,  # no push is refused for its age
            "not_finite": sum(member.statistics.get("not_finite", 0) for member in (*servers, *workers)),
        },
        "lost_updates": 0,  # a lost shard ends the job, so one that goes on has lost none
    }


def _member(member: Member) -> Header:
    return {
        "name": member.name,
        "pid": member.joined.get("pid"),
        "host": member.joined.get("host"),
        "state": "joined" if member.live else "left",
    }


def _pushes(worker: str, servers: list[Member]) -> Header:
    tallies = [t for server in servers if (t := server.statistics.get("workers", {}).get(worker))]
    total: Counter[str] = Counter()
    for tally in tallies:
        total.update(tally)
    return {
        "examples": total["examples"],
        "pushes": total["pushes"],
        "staleness_mean": total["staleness_sum"] / max(total["pushes"], 1),
        "staleness_max": max((tally["staleness_max"] for tally in tallies), default=0.0),
    }


def _epoch(ledger: Ledger, servers: list[Member], now: float) -> Header:
    by_shard = (ledger.result or {}).get("examples_by_shard") or [
        examples if number == ledger.number else 0
        for server in servers
        for number, examples in server.statistics.get("progress", ())
    ]
    return {
        "epoch": ledger.terms["epoch"] + 1,
        "epochs": ledger.terms["epochs"],
        "examples": min(by_shard, default=0),
        "examples_by_shard": by_shard,
        "size": _size(ledger),
        "settled": ledger.result is not None,
        "seconds": round((now if ledger.ended is None else ledger.ended) - ledger.started, 4),
        "logs": ledger.logs,
    }


def _size(ledger: Ledger) -> int | None:
    """A dataset's examples are known only once they are applied: its last batch may be short."""
    if ledger.terms.get("nominal") and ledger.result and not ledger.stopped:
        return int(ledger.result["examples"])
    return None if ledger.terms.get("unit") else ledger.terms["examples"]
