"""KerasTuner with a heteps strategy. The best model's loss, computed again in NumPy, must be the best trial's score."""

import copy
import json
from pathlib import Path

import keras
import keras_tuner as kt
import numpy as np
import pytest
import tensorflow as tf

from heteps.errors import HetepsError, JobFailed
from heteps.workers.tensorflow.tuner.project import Project
from tests.support.commands import temporary_commands

X = np.random.default_rng(0).normal(size=(64, 2)).astype("float32")
FIT = {"x": X, "y": X[:, :1], "validation_data": (X, X[:, :1]), "batch_size": 4, "verbose": 0}


def tuner_of(strategy, folder, rates, optimizer=keras.optimizers.SGD, **settings):
    def build(hp):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile(optimizer(hp.Choice("rate", rates)), "mse")
        return model

    return kt.GridSearch(build, "val_loss", distribution_strategy=strategy, directory=folder, **settings)


@pytest.mark.long
def test_a_trial_that_diverges_fails_alone(strategy, tmp_path):
    tuner = tuner_of(strategy, tmp_path, [1e20, 0.05])
    tuner.search(**FIT)
    assert [trial.status for trial in tuner.oracle.trials.values()] == ["FAILED", "COMPLETED"]
    assert tuner.get_best_hyperparameters()[0]["rate"] == 0.05
    loss = np.mean((tuner.get_best_models()[0](X) - X[:, :1]) ** 2)
    assert loss == pytest.approx(tuner.oracle.get_best_trials()[0].score, rel=1e-4)
    # KerasTuner reads the folder without heteps.
    assert tuner_of(None, tmp_path, [1e20, 0.05]).get_best_hyperparameters()[0]["rate"] == 0.05


@pytest.mark.long
def test_a_failed_job_or_a_refused_setting_ends_the_search(in_mode, tmp_path, monkeypatch):
    strategy = in_mode("async")
    tuner = tuner_of(strategy, tmp_path, [0.1, 0.2], keras.optimizers.Adadelta)
    with pytest.raises(HetepsError, match="Adadelta"):
        tuner.search(**FIT)

    def fail(*args, **kwargs):
        raise JobFailed("server-0 is lost.")

    monkeypatch.setattr(type(strategy), "fit", fail)
    tuner = tuner_of(strategy, tmp_path, [0.1, 0.2], overwrite=True)
    with pytest.raises(JobFailed, match="server-0 is lost"):
        tuner.search(**FIT)
    assert [trial.status for trial in tuner.oracle.trials.values()] == ["RUNNING"]


def test_a_worker_whose_tuner_differs_is_told_so(strategy, tmp_path, monkeypatch):
    tuner = tuner_of(strategy, tmp_path, [0.1])
    monkeypatch.setattr(type(strategy), "broadcast", lambda self, value: ("STOPPED trial 0000 of ['rate']", {}))
    with pytest.raises(HetepsError, match=r"searches differ: the chief's tuner has STOPPED .* has RUNNING"):
        tuner.search(**FIT)


def test_weights_that_a_worker_has_only_replayed_are_never_loaded(strategy, tmp_path, monkeypatch):
    worker = strategy._connection.worker
    project = Project(strategy, worker, str(tmp_path), overwrite=False)
    project.save_weights("0", lambda path: Path(path).write_text("first epoch"))
    project.require("0")
    strategy.gather(None)
    monkeypatch.setattr(worker.exchange, "replaying", True)
    project.save_weights("0", lambda path: Path(path).write_text("a later trial's"))
    assert (tmp_path / "trial_0" / "checkpoint.weights.h5").read_text() == "first epoch"
    with pytest.raises(HetepsError, match="does not have the weights of trial 0"):
        project.require("0")


def test_the_strategy_has_what_tools_ask_of_one(strategy):
    extended = strategy.extended
    assert extended.should_checkpoint is extended.should_save_summary is strategy.is_chief is True
    assert (extended.experimental_between_graph, extended._in_multi_worker_mode()) == (True, False)
    assert copy.deepcopy([strategy])[0] is strategy
    assert strategy.gather(tf.ones((2, 3)), axis=0).shape == (2, 3)
    assert strategy.gather("value") == ["value"]


def test_private_names_are_where_the_search_expects(tmp_path):
    tuner = tuner_of(None, tmp_path, [0.1])
    for owner, names in (
        (tuner, "_try_run_and_update_trial _run_and_update_trial _build_and_fit_model _build_hypermodel"),
        (tuner.oracle, "_seed_state _save_trial _record_values _set_project_dir"),
        (kt.src.engine.tuner_utils.SaveBestEpoch, "_save_model"),
    ):
        assert [name for name in names.split() if not hasattr(owner, name)] == []
    assert tuner._get_checkpoint_fname("0").endswith("/trial_0/checkpoint.weights.h5")
    assert tuner._get_build_config_fname("0").endswith("/trial_0/build_config.json")


@pytest.fixture(scope="module")
def job():
    with temporary_commands() as commands:
        (commands.folder / "shared" / "old" / "trial_9").mkdir(parents=True)
        commands.heteps("run", "--workers", "2", str(Path(__file__).with_name("searches.py"))).succeed(560)
        yield commands.folder


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "trained", "trials"),
    [("grid", 2, 2), ("bayesian", 3, 3), ("hyperband", 5, 5), ("reloaded", 0, 3), ("restarted", 3, 3)],
)
def test_two_workers_run_one_search_and_both_get_the_best_model(job, name, trained, trials):
    one, other = (json.loads((job / f"{rank}.json").read_text())[name] for rank in range(2))
    assert one == other
    assert (len(one["trained"]), len(one["scores"])) == (trained, trials)
    assert one["loss"] == pytest.approx(min(one["scores"]), rel=1e-4)


@pytest.mark.long
def test_overwrite_removes_the_old_search_but_a_restarted_worker_leaves_the_new_one(job):
    assert (job / "died").exists()
    files = ["build_config.json", "checkpoint.version", "checkpoint.weights.h5", "trial.json"]
    project = job / "shared" / "old"
    assert sorted(str(path.relative_to(project)) for path in project.glob("*/*")) == [
        f"trial_{number}/{file}" for number in range(3) for file in files
    ]
    assert not (project / "trial_9").exists()
