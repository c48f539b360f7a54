"""The parts of the convergence and accuracy benchmarks that need no data."""

import math
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.accuracy import order
from benchmarks.convergence import __main__ as program
from benchmarks.convergence import data, studies
from benchmarks.convergence.ablations import ABLATIONS, ablated
from benchmarks.convergence.fleets import FLEETS, NO_NETWORK, STEP_SECONDS
from benchmarks.convergence.recommender import PENALTY, TABLES, Recommender
from benchmarks.convergence.results import Results, rule_digest
from benchmarks.convergence.speedup import equivalent_length
from benchmarks.convergence.training import train
from benchmarks.convergence.trial import Outcome, Reading, Trial
from benchmarks.convergence.workloads import MODELS, WORKLOADS
from benchmarks.errors import BenchmarkError
from heteps.optimizers import named
from heteps.testing import SimulatedCluster

MLP, RECOMMENDER = WORKLOADS[0], WORKLOADS[-1]
CURVE = {1 / 8: 4.0, 1 / 4: 3.0, 1 / 2: 2.0, 1: 1.0}


@pytest.mark.parametrize(
    ("loss", "length"), [(2, 1 / 2), (1.5, 2**-0.5), (4, 1 / 8), (0.2, 1), (4.1, 0), (math.inf, 0), (math.nan, 0)]
)
def test_a_loss_is_read_off_one_machines_curve(loss, length):
    assert equivalent_length(CURVE, loss) == pytest.approx(length)


def test_a_curve_that_turns_up_again_credits_the_shorter_run():
    assert equivalent_length(CURVE | {1: 2.5}, 2.5) == pytest.approx(2**-1.5)


@pytest.fixture
def made_up(tmp_path):
    """Results of a model whose loss falls by 1 as its run doubles, and of which a fleet learns `learns(trial)`."""
    trained = []

    def results(learns, seeds=1):
        def outcome(trial):
            trained.append(trial)
            if not (part := trial.length * learns(trial)):
                return Outcome([])
            seconds = MODELS["mlp"].steps * STEP_SECONDS / FLEETS[trial.fleet].limit
            return Outcome([Reading(trial.examples, 1 - math.log2(part))], seconds)

        return Results(tmp_path, range(seeds), lambda trials: [(trial, outcome(trial)) for trial in trials])

    results.trained = trained
    return results


def test_the_main_table_has_each_fleets_limit_times_what_it_learns(made_up):
    learns = {"one": 1, "lab": 2, "equal8": 0.75, "equal16": 0.25, "mixed8": 0}
    report = studies.speed_ups(made_up(lambda trial: learns[trial.fleet]), [MLP])
    assert report.rows[1:] == [["Limit", "2.4", "8", "16", "2.75"], [MLP.title, "2.40", "6.00", "4.00", "under 0.34"]]
    assert [target.met for target in report.targets] == [True, True, False, False]


def test_a_seed_that_falls_off_the_curve_is_not_shown_as_a_speed_up_of_zero(made_up):
    learns = {"one": (1, 1), "equal32": (1 / 2, 1 / 16), "equal64": (1 / 16, 1 / 16)}
    report = studies.large_fleets(made_up(lambda trial: learns[trial.fleet][trial.seed], seeds=2), [MLP])
    assert report.rows[2][1:] == ["5.66 (under 4 to 16.0)", "under 8"]


def test_a_missed_target_fails_the_program_only_with_enough_seeds(tmp_path, monkeypatch, capsys):
    def diverge_on_fleets(trials, **_):
        return [(t, Outcome([] if t.stale else [Reading(t.examples, 1 / t.length)])) for t in trials]

    monkeypatch.setattr(program, "train_all", diverge_on_fleets)
    program.main(["speed-up"], ["transformer"], seeds=1, out=tmp_path)
    assert "neither passes nor fails" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="A target was missed"):
        program.main(["speed-up"], ["transformer"], out=tmp_path)


def test_sync_mode_is_given_its_best_rate(made_up):
    def learns(trial):
        rounds = trial.batch > 1 or trial.method == "sync"
        return 0.8 / (1 + abs(math.log2(trial.workload.rate / MLP.rate) - 3)) if rounds else 1 - (trial.stale / 4)

    report = studies.sync(made_up(learns), [MLP])
    assert report.rows[1][1:] == ["1.92 (8)", "6.40 (8)", "12.80 (8)", "2.20 (8)"]
    assert report.targets[0].met and report.targets[0].measured.startswith("0.94")


@pytest.mark.parametrize(("collapsing", "met"), [({"equal16"}, False), ({"one", "equal16"}, True), (set(), True)])
def test_only_a_collapse_that_one_machine_lacks_misses_the_target(made_up, collapsing, met):
    results = made_up(lambda trial: 0.1 if trial.fleet in collapsing and trial.workload != MLP else 1)
    assert studies.high_rate(results, [MLP]).targets[0].met == met


def test_a_second_run_trains_only_what_is_missing_or_has_another_rule(made_up):
    alone, fleet = Trial(MLP), Trial(MLP, "lab")
    for seeds in (1, 2):
        made_up(lambda trial: 1, seeds).complete([alone, fleet, alone])
    assert made_up.trained == [alone, fleet, replace(alone, seed=1), replace(fleet, seed=1)]
    made_up.trained.clear()
    try:
        with ablated("no_lead"):
            rule_digest.cache_clear()
            made_up(lambda trial: 1).complete([alone, fleet])
    finally:
        rule_digest.cache_clear()
    assert made_up.trained == [fleet]


@pytest.mark.parametrize("fleet", ["lab", "mixed8", "return", "grow"])
def test_a_fleet_is_as_fast_as_its_limit_until_it_is_upset(fleet):
    cluster = SimulatedCluster(**FLEETS[fleet].cluster(reference=8, steps=2000))
    result = cluster.train(lambda weights, rows: {"w": [1.0]}, {"w": [0.0]}, 8 * 2000, batch_size=8)
    assert len(result.fired) == FLEETS[fleet].absent + FLEETS[fleet].joining and all(result.fired.values())
    at_the_limit = result.seconds == pytest.approx(2000 * STEP_SECONDS / FLEETS[fleet].limit, rel=0.03)
    assert at_the_limit == (not result.fired)


def test_each_ablation_changes_the_result():
    def final(method):
        with ablated(method):
            cluster = SimulatedCluster(workers=3)
            return float(cluster.train(lambda weights, rows: weights, {"w": [1.0]}, 2000, "adam").weights["w"][0])

    assert len(set(map(final, ["full", *ABLATIONS]))) == 1 + len(ABLATIONS)


def test_the_recommenders_gradients_are_the_slopes_of_its_loss():
    random = np.random.default_rng(0)
    part = data.Part(np.arange(10).reshape(5, 2), random.uniform(1, 5, 5))
    model = Recommender(part, named("adagrad", {}), float, seed=0)
    rows = [random.normal(size=(5, width)) for _, width, _ in TABLES]

    def loss(user, film, user_bias, film_bias):
        guess = part.y.mean() + (user * film).sum(1) + (user_bias + film_bias)[:, 0]
        return np.mean((guess - part.y) ** 2 + PENALTY * (user**2 + film**2).sum(1))

    changes = [1e-7 * random.normal(size=each.shape) for each in rows]
    slope = sum(
        (gradient * change).sum() for gradient, change in zip(model.gradients(rows, part.y), changes, strict=True)
    )
    assert loss(*map(np.add, rows, changes)) - loss(*rows) == pytest.approx(slope, rel=1e-4)


def test_a_fleet_trains_the_recommenders_tables(tmp_path):
    users, films = np.random.default_rng(0).integers(50, size=(2, data.RATINGS))
    np.savetxt(tmp_path / "u.data", np.c_[users, films, 1 + 2 * (users % 2) + 2 * (films % 2)], "%d", "\t")
    trial = Trial(RECOMMENDER, "lab", length=1 / 40, watched=True)
    first, *_, last = train(trial, data.Folders(ratings=tmp_path)).readings
    assert first.loss > 1 and last.loss < 0.1 and last.examples == trial.examples


@pytest.mark.parametrize(("content", "words"), [(None, "Give --ratings"), ("1\t2\t3\t4\n", "has 1 ratings")])
def test_other_ratings_than_movielens_100k_are_refused(tmp_path, content, words):
    if content:
        (tmp_path / "u.data").write_text(content)
    with pytest.raises(BenchmarkError, match=words):
        data.ratings(data.Folders(ratings=tmp_path))


def test_a_replay_has_the_staleness_of_the_recorded_job():
    def pushes(**settings):
        with order.recorded() as found:
            cluster = SimulatedCluster(workers=3, **NO_NETWORK, **settings)
            cluster.train(lambda weights, rows: weights, {"w": [1.0]}, 32 * 300)
        return sorted(found)

    bursts, steady = pushes(jitter=1.0), pushes(jitter=0.01)
    with order.replayed(bursts):
        assert pushes(seed=1)[:250] == bursts[:250] != steady[:250]
    assert order.Staleness.of(bursts).deviation > 2 * order.Staleness.of(steady).deviation
