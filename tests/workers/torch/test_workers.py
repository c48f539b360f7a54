"""Several workers, with real servers and links. Most tests count how often each example is applied."""

import math
import threading
import time
from itertools import chain, pairwise

import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, Dataset

from heteps import HetepsError
from heteps.workers.torch import staging
from heteps.workers.torch.strategy import TorchStrategy
from tests.support.commands import DEADLINE
from tests.support.threaded_jobs import job
from tests.workers.torch.support import (
    Counter,
    assert_all_equal,
    cnn,
    exchange_often,
    indices,
    on_workers,
    pictures,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:os.fork")


@pytest.fixture(autouse=True)
def often(monkeypatch):
    exchange_often(monkeypatch)


def counter(strategy, examples, loader, dtype=torch.float32):
    model = Counter(examples, dtype)
    return strategy.prepare(model, SGD(model.parameters(), 1.0), loader)


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"drop_last": True}, {"shuffle": True, "num_workers": 1}], ids=str
)
def test_each_example_is_applied_once(options):
    def script(strategy):
        model, optimizer, loader = counter(strategy, 403, indices(403, **options))
        seen = []
        for epoch in range(1, 3):
            seen.append(train(model, optimizer, loader))
            assert model.counts.tolist() == [epoch] * 400 + [epoch * ("shuffle" in options)] * 3
        return seen

    results, report = on_workers(script)
    plain = indices(403, **options)
    for epoch in range(2):  # the batches are those of one machine
        assert sorted(batch for seen in results for batch in seen[epoch]) == sorted(x.tolist() for (x,) in plain)
    assert sum(any(seen) for seen in results) > 1
    assert report["mode"] == "local"
    assert [epoch["examples"] for epoch in report["epochs"]] == [400 if "drop_last" in options else 403] * 2


def test_workers_whose_generators_differ_take_the_chiefs_order():
    def script(strategy):
        loader = indices(200, shuffle=True)
        loader.generator.manual_seed(strategy.rank)
        model, optimizer, loader = counter(strategy, 200, loader)
        train(model, optimizer, loader)
        return model.counts.tolist()

    assert on_workers(script)[0] == [[1] * 200] * 3


def test_a_groups_batch_size_is_honoured_at_a_rate_that_suits_it():
    def script(strategy):
        model, optimizer, loader = counter(strategy, 400, indices(400))
        seen = train(model, optimizer, loader)
        return seen, model.counts.detach(), optimizer.param_groups[0]["lr"]

    (large, counts, _), (small, _, rate) = on_workers(script, (None, 2))[0]
    assert (max(map(len, large)), max(map(len, small)), rate) == (8, 2, 1.0)
    assert counts[list(chain(*large))].unique().tolist() == [1]
    assert counts[list(chain(*small))].unique().tolist() == [0.25]


@pytest.mark.parametrize("every", [1, 4])
def test_schedulers_end_where_they_do_on_one_machine(every):
    def script(strategy):
        model, optimizer, loader = counter(strategy, 803, indices(803))
        other = SGD(model.parameters(), 0.0)
        cycle = lr_scheduler.OneCycleLR(other, 1.0, total_steps=2 * (len(loader) // every))
        cycle, each_epoch = strategy.prepare(cycle, lr_scheduler.StepLR(SGD(model.parameters(), 1.0), 1))
        ends, within = [], []
        for _ in range(2):
            for number, (batch,) in enumerate(loader, 1):
                model(batch).backward()
                if number % every == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    other.step()
                    cycle.step()
                    within.append((cycle.last_epoch - len(ends) * (101 // every), number // every))
            each_epoch.step()
            ends.append((cycle.last_epoch, each_epoch.last_epoch, strategy.iterations))
        return ends, within

    results, report = on_workers(script)
    assert [ends for ends, _ in results] == [[(101 // every, 1, 101), (2 * (101 // every), 2, 202)]] * 3
    assert [epoch["examples"] for epoch in report["epochs"]] == [803, 803]
    within = [pair for _, own in results for pair in own]
    assert all(steps <= 101 // every for steps, _ in within)
    assert sum(steps for steps, _ in within) > 1.3 * sum(calls for _, calls in within)  # about 3, on equal workers


def test_a_plateau_is_found_in_the_mean_of_the_workers_metrics():
    def script(strategy):
        model, optimizer, loader = counter(strategy, 80, indices(80))
        scheduler = strategy.prepare(lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
        for metric in ([5, 5, 5], [1, 9, 8]):
            train(model, optimizer, loader)
            scheduler.step(torch.tensor(metric[strategy.rank]))
        return optimizer.param_groups[0]["lr"]

    assert on_workers(script)[0] == [0.1] * 3


def test_means_cover_the_job_and_reach_the_report():
    def script(strategy):
        model, optimizer, loader = counter(strategy, 403, indices(403))
        total = count = 0
        for (batch,) in loader:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
            assert strategy.mean("inside", batch.sum(), len(batch)) is None
            total, count = total + (batch**2).sum(), count + len(batch)
        return strategy.mean("inside"), strategy.mean("after", total, count), strategy.mean("none", 0, 0)

    results, report = on_workers(script)
    squares = sum(index**2 for index in range(403)) / 403
    assert [result[:2] for result in results] == [(201, squares)] * 3
    assert math.isnan(results[0][2])
    assert report["epochs"][0]["logs"] == {"inside": 201, "after": squares}


def test_evaluation_is_shared_out_and_sees_only_the_true_weights():
    def script(strategy):
        model, optimizer, loader = counter(strategy, 400, indices(400))
        held_out = strategy.prepare(indices(390, 20))
        train(model, optimizer, loader)
        true, seen = model.counts.detach().clone(), []
        for (batch,) in held_out:
            time.sleep(0.002)
            assert torch.equal(model.counts, true)
            seen += batch.tolist()
        assert strategy.iterations == 50
        return seen, model.counts.detach() - true

    results, _ = on_workers(script, correction="full")
    assert sorted(index for seen, _ in results for index in seen) == list(range(390))
    assert not any(moved.any() for _, moved in results)


def test_a_break_ends_the_epoch_for_all_and_a_look_at_a_batch_trains_nothing():
    def script(strategy):
        model, optimizer, loader = counter(strategy, 40000, indices(40000))
        assert len(next(iter(strategy.prepare(indices(8))))[0]) == 8  # which only one worker can lease
        seen = []
        for (batch,) in loader:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
            seen += batch.tolist()
            if strategy.rank == 1 and len(seen) == 40:
                break
        return strategy.is_chief, seen, model.counts.detach()

    results, report = on_workers(script)
    seen = sorted(index for _, own, _ in results for index in own)
    assert len(seen) == report["epochs"][1]["examples"] < 40000
    for _, _, counts in results:
        assert counts.nonzero().flatten().tolist() == seen


@pytest.mark.parametrize("staged", [False, True], ids=["directly", "as on a GPU"])
def test_bfloat16_weights_lose_no_small_change_of_another_worker(staged, monkeypatch):
    """One worker adds 1/1024 at a time to a weight that the other holds as 256, where bfloat16 has steps of 2."""
    monkeypatch.setattr(staging, "DEVICE_TYPES", ("cpu",) * staged)

    def script(strategy):
        model = Counter(64, torch.float32 if strategy.rank else torch.bfloat16)
        nn.init.constant_(model.counts, 256)
        model, optimizer, loader = strategy.prepare(model, SGD(model.parameters(), strategy.rank / 1024), indices(800))
        steps = 0
        for _ in range(2):
            for _ in loader:
                optimizer.zero_grad()
                model(torch.tensor([0])).backward()
                optimizer.step()
                steps += 1
        return steps, model.counts[:2].tolist()

    (others, narrow), (steps, wide) = on_workers(script, (None, None))[0]
    assert steps and others
    assert wide == pytest.approx([256 + steps / 1024, 256], abs=2e-3)
    assert narrow == [256, 256]


class Stateful(nn.Module):
    """A model with every kind of tensor."""

    def __init__(self, rank):
        super().__init__()
        self.cnn = cnn().to(memory_format=torch.channels_last)
        self.first, self.tied = nn.Linear(5, 5), nn.Linear(5, 5)
        self.tied.weight = self.first.weight
        self.phase = nn.Parameter(torch.ones(5, dtype=torch.complex64))
        self.frozen = nn.Parameter(torch.ones(1 << 20), requires_grad=False)
        self.unseeded = nn.Parameter(torch.full((5,), 1.0 + rank, dtype=torch.bfloat16), requires_grad=False)
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("constant", torch.tensor([0.1, 0.7]))
        self.register_buffer("replaced", torch.zeros(()))
        self.register_buffer("large", torch.zeros(20_000))
        self.register_buffer("pointer", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        time.sleep(0.001)
        self.replaced = 0.9 * self.replaced + 0.1 * x.square().mean()
        self.large.lerp_(x.square().mean(), 0.1)
        self.pointer += len(x)
        return self.tied(self.first(self.cnn(x))) * self.unseeded * self.phase.abs()


@pytest.mark.parametrize("staged", [False, True], ids=["directly", "as on a GPU"])
def test_every_worker_holds_the_same_model_between_epochs(staged, monkeypatch):
    monkeypatch.setattr(staging, "DEVICE_TYPES", ("cpu",) * staged)

    def script(strategy):
        model = Stateful(strategy.rank)
        loader = DataLoader(pictures(800), 16)
        model, optimizer, loader = strategy.prepare(model, torch.optim.Adam(model.parameters(), 0.01), loader)
        states = []
        for _ in range(3):
            for x, y in loader:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                strategy.mean("loss", loss)
            states.append({name: value.clone() for name, value in model.state_dict().items()})
        assert model.tied.weight is model.first.weight
        assert model.cnn[0].weight.is_contiguous(memory_format=torch.channels_last)
        return states

    results, report = on_workers(script, correction="full")
    assert_all_equal(results)
    last = results[0][-1]
    assert last["cnn.1.num_batches_tracked"] == 150
    assert torch.equal(last["constant"], torch.tensor([0.1, 0.7])) and last["unseeded"].tolist() == [1] * 5
    assert [float(last["replaced"]), float(last["large"][0])] == pytest.approx([1, 1], abs=0.1)
    with torch.no_grad():
        convolved = nn.functional.conv2d(pictures(800).tensors[0], last["cnn.0.weight"], last["cnn.0.bias"])
    torch.testing.assert_close(last["cnn.1.running_var"], convolved.var((0, 2, 3)), rtol=0.3, atol=0)
    assert report["epochs"][-1]["logs"]["loss"] < report["epochs"][0]["logs"]["loss"]
    assert sum(server["weight_bytes"] for server in report["servers"]) < 100_000  # without the 4 MiB that are frozen


def test_what_the_chief_sets_between_epochs_reaches_everyone():
    def script(strategy):
        model = nn.ModuleList([Counter(80), nn.Linear(2, 2).requires_grad_(False)])
        nn.init.zeros_(model[1].weight), nn.init.zeros_(model[1].bias)
        model, optimizer, loader = strategy.prepare(model, SGD(model.parameters(), 1.0), indices(80))
        train(model[0], optimizer, loader)
        if strategy.is_chief:
            nn.init.constant_(model[0].counts, 10), nn.init.ones_(model[1].bias)
        elif strategy.rank == 1:
            nn.init.constant_(model[0].counts, -5)
        train(model[0], optimizer, loader)
        return model[0].counts.tolist(), model[1].bias.tolist()

    assert on_workers(script)[0] == [([11] * 80, [1, 1])] * 3


def test_tensors_are_shared_as_arrays():
    def script(strategy):
        train(*counter(strategy, 80, indices(80)))
        with pytest.raises(HetepsError, match="bfloat16 cannot be shared"):
            strategy.gather(torch.ones(1, dtype=torch.bfloat16))
        return [each.tolist() for each in strategy.gather(nn.Parameter(torch.ones(1)) * strategy.rank)]

    assert on_workers(script)[0] == [[[0], [1], [2]]] * 3


def test_a_second_model_replaces_the_first():
    def script(strategy):
        models = []
        for examples in (80, 40):
            model, optimizer, loader = counter(strategy, examples, indices(examples))
            train(model, optimizer, loader)
            models.append(model)
        return [model.counts.tolist() for model in models]

    results, report = on_workers(script)
    assert results == [[[1] * 80, [1] * 40]] * 3
    assert sum(server["weight_bytes"] for server in report["servers"]) < 4 * 80


class Timed(Dataset):
    """Items that say when they were loaded."""

    def __len__(self):
        return 300

    def __getitem__(self, index):
        return index, time.monotonic()


def test_a_loaders_processes_load_ahead_across_leases():
    def script(strategy):
        loader = DataLoader(Timed(), 1, num_workers=1, prefetch_factor=3)
        model, _, loader = counter(strategy, 300, loader)
        asked, ahead = 0.0, []
        for index, loaded in loader:
            ahead.append((int(index), float(loaded) < asked))
            model(index).backward()
            time.sleep(0.01)
            asked = time.monotonic()
        return ahead

    results, _ = on_workers(script, (None, None))
    starts = [early for own in results for (last, _), (index, early) in pairwise(own) if index != last + 1]
    assert any(starts)


def test_a_loop_that_freezes_a_critic_at_each_step_keeps_training_it():
    def script(strategy):
        model = nn.ModuleList([Counter(200), Counter(200), Counter(200)])
        model, optimizer, loader = strategy.prepare(model, SGD(model.parameters(), 1.0), indices(200))
        for epoch in range(3):
            model[2].requires_grad_(epoch < 2)
            for (batch,) in loader:
                model[1].requires_grad_(True)
                optimizer.zero_grad()
                sum(each(batch) for each in model).backward()
                optimizer.step()
                model[1].requires_grad_(False)
        return [each.counts.unique().tolist() for each in model]

    assert on_workers(script)[0] == [[[3], [3], [2]]] * 3


def test_buffers_that_differ_only_in_order_or_that_evaluation_sets_become_the_chiefs():
    def script(strategy):
        model = nn.ModuleList([Counter(400), nn.BatchNorm1d(1, momentum=None)])
        model.register_buffer("rows", torch.arange(30.0).roll(strategy.rank)[:, None].repeat(1, 768))
        model.register_buffer("sparse", torch.eye(2).to_sparse())
        model.register_buffer("wide", torch.tensor(1700000001.25, dtype=torch.float64))
        model, optimizer, loader = strategy.prepare(model, SGD(model.parameters(), 1.0), indices(400))
        train(model[0], optimizer, loader)
        with torch.no_grad():
            for (batch,) in loader:
                model[1](batch[:, None] / 1.0)
        return model.rows[:2, 0].tolist(), float(model.wide), float(model[1].running_var)

    results, _ = on_workers(script)
    assert results == [results[0]] * 3 and results[0][:2] == ([0, 1], 1700000001.25)
    assert results[0][2] in (pytest.approx(6), 1)  # that of 8 numbers in a row, unless the chief had no batch


def test_a_look_at_a_batch_does_not_make_the_next_module_replace_the_first():
    def script(strategy):
        first, loader = strategy.prepare(Counter(80), indices(80))
        next(iter(loader))
        nn.init.constant_(first.counts, 5 + strategy.rank)  # as an initialisation from data would
        second = Counter(80)
        second, optimizer = strategy.prepare(second, SGD([first.counts, second.counts], 1.0))
        loader.collate_fn = lambda examples: [torch.cat([each[0].repeat(2) for each in examples])]
        train(lambda batch: first(batch) + second(batch), optimizer, loader)
        return first.counts.unique().tolist(), second.counts.unique().tolist()

    assert on_workers(script)[0] == [([7], [2])] * 3


def test_warnings_of_a_scheduler_that_is_not_prepared_and_of_a_script_that_ends_in_an_epoch(caplog):
    def script(strategy):
        _, optimizer, loader = counter(strategy, 8000, indices(8000))
        scheduler = lr_scheduler.StepLR(optimizer, 1)
        for _ in zip(range(3), loader, strict=False):
            optimizer.step()
            scheduler.step()

    on_workers(script, (None, None))
    assert "a scheduler that is not prepared" in caplog.text
    assert "has ended its script within an epoch" in caplog.text


def collectives_of(strategy, epoch):
    """Those that each of three calls of `epoch` makes, after a first."""
    counts = []
    for _ in range(4):
        epoch()
        counts.append(strategy._connection.worker.collectives)
    return [after - before for before, after in pairwise(counts)]


@pytest.mark.parametrize("seeded", [True, False], ids=["equal generators", "other generators"])
def test_one_collective_opens_an_epoch_and_one_ends_it(seeded):
    def script(strategy):
        loader = indices(200, shuffle=True)
        loader.generator.manual_seed(0 if seeded else strategy.rank)
        model, optimizer, loader = counter(strategy, 200, loader)
        return collectives_of(strategy, lambda: train(model, optimizer, loader)), model.counts.tolist()

    assert on_workers(script)[0] == [([2, 2, 2], [4] * 200)] * 3


def test_workers_agree_on_a_random_number_of_batches_before_they_open_the_epoch():
    class Uneven:
        def __init__(self, seed):
            self.generator = torch.Generator().manual_seed(seed)

        def __iter__(self):
            return (each.tolist() for each in torch.arange(200).split(int(torch.randint(4, 30, (), **vars(self)))))

    def script(strategy):
        loader = DataLoader(indices(200).dataset, batch_sampler=Uneven(strategy.rank))
        model, optimizer, loader = counter(strategy, 200, loader)
        return collectives_of(strategy, lambda: train(model, optimizer, loader)), model.counts.tolist()

    assert on_workers(script)[0] == [([3, 3, 3], [4] * 200)] * 3


def test_a_late_worker_whose_model_has_changed_between_two_epochs_leaves_the_job_alone():
    def script(client):
        strategy = TorchStrategy(lambda: client, "auto", "none")
        model, optimizer, loader = counter(strategy, 80, indices(80))
        train(model, optimizer, loader)
        if trained.is_set():
            model.added = nn.Parameter(torch.zeros(1))
        train(model, optimizer, loader)
        trained.set()
        refused.wait(DEADLINE)
        return model.counts.tolist()

    trained, refused = threading.Event(), threading.Event()
    with job() as running:
        first = running.start(script, "w0-0")
        assert trained.wait(DEADLINE)
        error = running.start(script).exception(DEADLINE)
        refused.set()
        assert "has another model or batch size than the job" in str(error)
        assert first.result(DEADLINE) == [2] * 80
