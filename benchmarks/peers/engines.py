"""The peers' engines, each set up as its documentation says, in a process group that exists already."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from benchmarks.errors import BenchmarkError
from benchmarks.peers.training import AnyEngine, Ddp, DiLoCo, PostLocal, PowerSgd


@contextmanager
def running(
    engine: AnyEngine, model: nn.Module, optimizer: Optimizer, rounds: int, address: str
) -> Iterator[tuple[nn.Module, Optimizer]]:
    """The model to call and the optimizer to step. Other workers reach this one at `address`."""
    match engine:
        case Ddp():
            yield _ddp(model, engine.buckets), optimizer
        case PowerSgd():
            yield _power_sgd(engine, model), optimizer
        case PostLocal():
            yield _post_local(engine, model, optimizer)
        case DiLoCo():
            with _diloco(engine, model, optimizer, rounds, address):
                yield model, optimizer


def _ddp(model: nn.Module, buckets: int = 1) -> DistributedDataParallel:
    """Each worker keeps its own batch-normalisation statistics, which spares a broadcast in every step."""
    megabytes = sum(weight.nbytes for weight in model.parameters()) / buckets / 2**20
    return DistributedDataParallel(
        model, forward_sync_buffers=False, bucket_cap_mb=megabytes, gradient_as_bucket_view=True
    )


def _power_sgd(engine: PowerSgd, model: nn.Module) -> nn.Module:
    """It has one bucket, since the hook's callbacks start all-reduces, which several could start in any order."""
    state = powerSGD_hook.PowerSGDState(
        None,
        engine.rank,
        start_powerSGD_iter=2,  # the least
        orthogonalization_epsilon=1e-8 if engine.bits == 32 else 1e-7,
        batch_tensors_with_same_shape=True,
    )
    hook = powerSGD_hook.powerSGD_hook
    wrapped = _ddp(model)
    wrapped.register_comm_hook(state, hook if engine.bits == 32 else default_hooks.fp16_compress_wrapper(hook))
    return wrapped


def _post_local(engine: PostLocal, model: nn.Module, optimizer: Optimizer) -> tuple[nn.Module, Optimizer]:
    state = post_localSGD_hook.PostLocalSGDState(None, None, engine.start, post_local_gradient_allreduce=False)
    wrapped = _ddp(model)
    wrapped.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    period = engine.periods[dist.get_rank()]
    averager = PeriodicModelAverager(period, warmup_steps=engine.start + period - 1)  # at the end of each period
    return wrapped, PostLocalSGDOptimizer(optimizer, averager)


@contextmanager
def _diloco(engine: DiLoCo, model: nn.Module, optimizer: Optimizer, rounds: int, address: str) -> Iterator[None]:
    """Each worker is a replica group of its own, and the first one has the lighthouse."""
    from torchft import Manager, ProcessGroupGloo, coordination, local_sgd  # type: ignore[import-not-found]

    rank, workers = dist.get_rank(), dist.get_world_size()
    with ExitStack() as stack:
        lighthouse = [""]
        if rank == 0:
            server = coordination.LighthouseServer(bind=f"{address}:0", min_replicas=workers)
            stack.callback(server.shutdown)
            lighthouse = [f"http://{address}:{server.address().rpartition(':')[2]}"]
        dist.broadcast_object_list(lighthouse)
        store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)  # type: ignore[attr-defined]
        manager = Manager(
            ProcessGroupGloo(),
            load_state_dict=None,
            state_dict=None,
            min_replica_size=workers,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            store_addr=address,
            store_port=store.port,
            lighthouse_addr=lighthouse[0],
            replica_id=f"worker_{rank}",
            hostname=address,
            init_sync=False,  # all have the same seed
        )
        stack.callback(manager.shutdown)
        manager.start_quorum()  # the first one connects the workers, which is not to be timed

        fragments, momentum = _fragments(model, engine.fragments), engine.outer_momentum
        outer = [torch.optim.SGD(each, engine.outer_rate, momentum, nesterov=momentum > 0) for each in fragments]
        with local_sgd.DiLoCo(
            manager,
            fragments,
            optimizer,
            outer,
            sync_every=engine.periods[rank],
            use_bucketization=True,
            fragment_sync_delay=engine.delays[rank],
            fragment_update_alpha=engine.alpha,
        ):
            yield
        if manager.current_step() != rounds * engine.fragments:
            raise BenchmarkError(f"torchft has committed only {manager.current_step()} exchanges in {rounds} rounds.")
        dist.barrier()


def _fragments(model: nn.Module, count: int) -> list[nn.ParameterList]:
    """Whole tensors, in fragments of sizes as equal as those allow."""
    fragments = [nn.ParameterList() for _ in range(count)]
    for weight in sorted(model.parameters(), key=lambda each: -each.numel()):
        min(fragments, key=lambda fragment: sum(each.numel() for each in fragment)).append(weight)
    return fragments
