"""A peer's worker: `python -m benchmarks.peers.worker RANK WORKERS ADDRESS IMAGES`.

It trains each `PeerTraining` that it reads, a line of JSON, and prints an `Outcome` for it. All workers run in one
folder, where they find each other through a file.
"""

import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist

from benchmarks.peers import engines
from benchmarks.peers.pace import pace
from benchmarks.peers.training import Ddp, Outcome, PeerTraining, PowerSgd
from benchmarks.peers.workloads import WORKLOADS, held_out_loss, loss, order, schedule


def train(training: PeerTraining, address: str, images: Path) -> Outcome:
    workload, engine, rank = WORKLOADS[training.workload], training.engine, dist.get_rank()
    (x, y), held_out = workload.parts(images)
    batch, period = engine.batches[rank], engine.round_steps[rank]
    steps = engine.shared_steps + training.rounds * period
    model = workload.model(training.seed)
    optimizer = workload.optimizer(model, engine.rate)
    scheduler = schedule(optimizer, steps)
    if training.step_seconds:
        pace(model, workload, training.step_seconds[rank])
    # DDP takes the plain mean of the workers' gradients. With this weight, that is the mean over all examples.
    weight = batch * len(engine.batches) / sum(engine.batches)
    averaged_steps = steps if isinstance(engine, Ddp | PowerSgd) else engine.shared_steps
    batches = list(batches_of(training, rank, len(x)))

    with engines.running(engine, model, optimizer, training.rounds, address) as (wrapped, stepper):
        dist.barrier()
        times = [time.perf_counter()]
        for step, indices in enumerate(batches):
            optimizer.zero_grad()
            value = loss(wrapped, x[indices], y[indices])
            (value * weight if step < averaged_steps else value).backward()
            workload.clip(model)
            stepper.step()
            scheduler.step()
            if step >= engine.shared_steps and (step + 1 - engine.shared_steps) % period == 0:
                times.append(time.perf_counter())
    seconds = [round(end - start, 6) for start, end in pairwise(times)]
    return Outcome(held_out_loss(model, held_out) if rank == 0 else None, seconds)


def batches_of(training: PeerTraining, rank: int, examples: int) -> Iterator[torch.Tensor]:
    """The indices of one worker's batches. The workers share out one machine's order, round by round."""
    engine = training.engine
    sizes = [batch * steps for batch, steps in zip(engine.batches, engine.round_steps, strict=True)]
    sizes = list(engine.batches) * engine.shared_steps + sizes * training.rounds
    for share in torch.split(order(examples, sum(sizes), training.seed), sizes)[rank :: len(engine.batches)]:
        yield from torch.split(share, engine.batches[rank])


def main(rank: str, workers: str, address: str, images: str) -> None:
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=int(rank), world_size=int(workers))
    for line in sys.stdin:
        outcome = train(msgspec.json.decode(line, type=PeerTraining), address, Path(images))
        print(msgspec.json.encode(outcome).decode(), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
