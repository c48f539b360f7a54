"""With one worker, a script ends with the weights that it has in plain PyTorch."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

from tests.workers.torch.support import Plain, alone, cnn, exchange_often, pictures

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:os.fork")


class Noisy(Dataset):
    """Pictures with random augmentation."""

    scale = 0.0

    def __init__(self):
        self.pictures = pictures()

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        x, y = self.pictures[index]
        return x + (0.1 + self.scale) * torch.randn_like(x), y


def set_scale(worker):
    torch.utils.data.get_worker_info().dataset.scale = 0.1 * worker


def doubled(examples):
    x, y = torch.utils.data.default_collate(examples)
    return 2 * x, y


class Ragged:
    """A batch sampler with no length."""

    def __iter__(self):
        yield from (part.tolist() for part in torch.randperm(100).split([7, 30, 2, 41, 20]))


class Clipping(torch.optim.SGD):
    def step(self):
        nn.utils.clip_grad_value_([p for group in self.param_groups for p in group["params"]], 0.01)
        super().step()


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 16, shuffle=True),
    "drop_last and collate_fn": lambda: DataLoader(pictures(), 16, shuffle=True, drop_last=True, collate_fn=doubled),
    "generator": lambda: DataLoader(pictures(), 16, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "sampler": lambda: DataLoader(pictures(), 16, sampler=WeightedRandomSampler(range(1, 101), 70)),
    "batch_sampler": lambda: DataLoader(pictures(), batch_sampler=Ragged()),
    "whole batches": lambda: DataLoader(list(DataLoader(pictures(), 16)), None, shuffle=True),
    "processes": lambda: DataLoader(Noisy(), 16, shuffle=True, num_workers=2, worker_init_fn=set_scale),
    "persistent processes": lambda: DataLoader(Noisy(), 20, shuffle=True, num_workers=2, persistent_workers=True),
}


def script(strategy, loader="shuffled", *, dtype=torch.float32, autocast=None, every=1, compiled=False, stop=None):
    torch.manual_seed(0)
    model = cnn().to(dtype, memory_format=torch.channels_last)
    groups = [{"params": model[0].parameters(), "weight_decay": 0.1}, {"params": model[1].parameters(), "lr": 0.003}]
    optimizers = torch.optim.AdamW(groups, 0.01), Clipping(model[5].parameters(), 0.1, momentum=0.9)
    schedulers = lr_scheduler.CosineAnnealingLR(optimizers[0], 21), lr_scheduler.StepLR(optimizers[1], 1, 0.5)
    scaler = torch.amp.GradScaler("cpu", 2.0**20, enabled=autocast == torch.float16)
    model = torch.compile(model, backend="aot_eager") if compiled else model
    each_step, data, *optimizers, model, each_epoch = strategy.prepare(
        schedulers[0], LOADERS[loader](), *optimizers, model, schedulers[1]
    )
    for _ in range(3):
        for number, (x, y) in enumerate(data, 1):
            with torch.autocast("cpu", autocast, enabled=bool(autocast)):
                loss = nn.functional.cross_entropy(model(x.to(dtype)), y)
            scaler.scale(loss).backward()
            if number % every == 0:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                for optimizer in optimizers:
                    scaler.step(optimizer)
                scaler.update()
                model.zero_grad()
                if number == stop:
                    break
                each_step.step()
        each_epoch.step()
    return model.state_dict(), [each.state_dict()["last_epoch"] for each in schedulers], scaler.get_scale()


def assert_as_plain(run, *arguments, **options):
    expected = run(Plain(), *arguments, **options)
    with alone() as strategy:
        torch.testing.assert_close(run(strategy, *arguments, **options), expected, rtol=0, atol=1e-5)
    return expected


@pytest.fixture(autouse=True)
def often(monkeypatch):
    exchange_often(monkeypatch)


@pytest.mark.parametrize("loader", LOADERS)
def test_any_loader(loader):
    assert_as_plain(script, loader)


@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.bfloat16}, {"dtype": torch.float64}, {"autocast": torch.bfloat16}, {"every": 3}, {"stop": 4}],
    ids=str,
)
def test_ways_to_step(options):
    assert_as_plain(script, **options)


@pytest.mark.filterwarnings("ignore:Detected call")
def test_a_scaler_that_skips_steps():
    assert assert_as_plain(script, autocast=torch.float16)[2] < 2.0**20


@pytest.mark.long
def test_a_compiled_model():
    assert_as_plain(script, "drop_last and collate_fn", compiled=True)


def test_a_look_at_a_batch_evaluation_and_a_layer_that_thaws():
    def run(strategy):
        torch.manual_seed(0)
        model = cnn()
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam(model[1:].parameters(), 0.01)
        loaders = DataLoader(pictures(), 16, shuffle=True), DataLoader(pictures(50), 40)
        model, optimizer, held_out, loader = strategy.prepare(model, optimizer, *reversed(loaders))
        kept = iter(loader)
        results = [next(kept)[1]]
        for epoch in range(3):
            if epoch == 1:
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
            if epoch == 2:
                nn.init.zeros_(model[5].bias)
            model.train()
            for x, y in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
            model.eval()
            results += [model(x).detach() for x, _ in held_out]
        return model.state_dict(), results

    assert_as_plain(run)


def test_prepared_objects_are_still_what_they_were():
    model = cnn()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler, loader = lr_scheduler.StepLR(optimizer, 1), DataLoader(pictures(), 16)
    state = scheduler.state_dict()
    with alone() as strategy:
        assert strategy.prepare(model) is model
        assert strategy.prepare(optimizer, scheduler) == (optimizer, scheduler)
        prepared = strategy.prepare(loader)
        assert strategy.prepare(prepared) is prepared
        assert isinstance(prepared, DataLoader) and isinstance(scheduler, lr_scheduler.StepLR)
        assert (len(prepared), prepared.batch_size, prepared.dataset) == (7, 16, loader.dataset)
        assert scheduler.state_dict() == state
        for _ in prepared:
            assert b"heteps" not in pickle.dumps((model, optimizer, scheduler))
        assert type(copy.deepcopy(scheduler)) is lr_scheduler.StepLR
