import keras
import numpy as np
import pytest
from keras import callbacks

import heteps
from tests.support.keras_models import assert_trains_like_keras, both, data, mlp

pytestmark = pytest.mark.mostly_long(3)

X, Y = data()


class Halving(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.set_weights([weight / 2 for weight in self.model.get_weights()])


class StopInMidEpoch(callbacks.Callback):
    def on_batch_end(self, batch, logs=None):
        self.model.stop_training = self.model.optimizer.iterations.numpy() == 7


class RateEachBatch(callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = 0.01 / (1 + batch)


@pytest.mark.parametrize(
    "make",
    [
        lambda: callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True),
        lambda: callbacks.ReduceLROnPlateau("loss", mode="max", patience=1),
        lambda: callbacks.LearningRateScheduler(lambda epoch: 0.01 / (1 + epoch)),
        Halving,
        StopInMidEpoch,
        RateEachBatch,
    ],
    ids=lambda make: type(make()).__name__,
)
def test_callback_acts_as_in_keras(strategy, make):
    assert_trains_like_keras(strategy, mlp, epochs=5, callbacks=lambda: [make()])


def test_hooks_come_in_the_order_and_with_the_logs_of_keras(strategy):
    def train(model):
        seen.append([])
        recorder = callbacks.Callback()
        for name in dir(recorder):
            if name.startswith(("on_train", "on_epoch", "on_test")):

                def record(*arguments, name=name, logs=None):
                    *numbers, logs = arguments if logs is None and arguments else (*arguments, logs)
                    seen[-1].append((name, numbers, {k: pytest.approx(v, abs=1e-5) for k, v in (logs or {}).items()}))

                setattr(recorder, name, record)
        model.fit(X, Y, 16, 2, 0, [recorder], validation_split=0.2, shuffle=False)

    seen = []
    both(strategy, mlp, train)
    assert [(name, n, {k: v.expected for k, v in logs.items()}) for name, n, logs in seen[1]] == seen[0]


def test_checkpoint_holds_that_epochs_weights_and_state(strategy, tmp_path):
    folders = iter(["plain", "ours"])

    def make():
        return [callbacks.ModelCheckpoint(tmp_path / next(folders) / "{epoch}.keras")]

    assert_trains_like_keras(strategy, mlp, callbacks=make)
    plain, ours = (keras.saving.load_model(tmp_path / folder / "2.keras") for folder in ("plain", "ours"))
    for expected, found in zip(
        plain.weights + plain.optimizer.variables, ours.weights + ours.optimizer.variables, strict=True
    ):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5)


@pytest.mark.parametrize("verbose", [0, 1, 2])
def test_verbose(strategy, capsys, verbose):
    with strategy.scope():
        model = mlp()
    model.fit(X, Y, batch_size=16, epochs=2, verbose=verbose)
    shown = capsys.readouterr().out
    assert ("Epoch 2/2" in shown and "5/5" in shown and "loss" in shown) if verbose else not shown


def test_nan_is_never_applied(strategy):
    poisoned = X.copy()
    poisoned[20, 0] = np.nan
    with strategy.scope():
        model = mlp()
    with pytest.raises(heteps.HetepsError, match=r"kernel on worker-0 holds NaN"):
        model.fit(poisoned, Y, batch_size=16, shuffle=False, verbose=0)
    history = model.fit(poisoned, Y, 16, epochs=3, shuffle=False, verbose=0, callbacks=[callbacks.TerminateOnNaN()])
    assert history.epoch == [0]
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_fit_works_again_after_an_interruption(strategy):
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    with strategy.scope():
        model = mlp()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, verbose=0, callbacks=[callbacks.LambdaCallback(on_train_batch_end=interrupt)])
    assert_trains_like_keras(strategy, mlp)


def test_checkpoints_in_mid_epoch(strategy, tmp_path):
    folders = iter(["plain", "ours"])

    def make():
        return [callbacks.ModelCheckpoint(tmp_path / next(folders) / "{epoch}-{batch}.keras", save_freq=4)]

    assert_trains_like_keras(strategy, mlp, callbacks=make)
    for folder in ("plain", "ours"):
        assert sorted(path.stem for path in (tmp_path / folder).iterdir()) == ["1-4", "2-3", "3-2"]
    plain, ours = (keras.saving.load_model(tmp_path / folder / "2-3.keras") for folder in ("plain", "ours"))
    for expected, found in zip(
        plain.weights + plain.optimizer.variables, ours.weights + ours.optimizer.variables, strict=True
    ):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5)


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_swap_ema_weights(strategy, swap_on_epoch):
    def build():
        return mlp(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.8))

    swap = lambda: [callbacks.SwapEMAWeights(swap_on_epoch)]  # noqa: E731
    assert_trains_like_keras(strategy, build, callbacks=swap, validation_split=0.2)


def test_under_compression_callbacks_still_see_the_true_weights(strategy, monkeypatch):
    monkeypatch.setattr(strategy._connection.worker.exchange, "compression", "bf16")
    seen = []

    def train(model):
        look = callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: seen.append(model.get_weights()[0]))
        model.fit(X, Y, batch_size=16, shuffle=False, verbose=0, callbacks=[look])

    plain, ours = both(strategy, lambda: mlp("sgd"), train)
    np.testing.assert_array_equal(seen[-1], ours.get_weights()[0])
    assert 0 < np.abs(seen[-1] - plain.get_weights()[0]).max() < 1e-4  # rounding the weights would move them by 1e-3


class HalvingFirst(callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.model.set_weights([weight / 2 for weight in self.model.get_weights()])


def test_weights_that_are_set_as_an_epoch_begins_are_those_that_it_trains(strategy):
    assert_trains_like_keras(strategy, mlp, epochs=3, callbacks=lambda: [HalvingFirst()])


@pytest.mark.parametrize(
    ("arguments", "each"),
    [
        ({}, 1),
        ({"validation_data": (X, Y)}, 2),
        ({"callbacks": [callbacks.LearningRateScheduler(lambda epoch: 0.01 / (1 + epoch))]}, 2),
        ({"callbacks": [callbacks.EarlyStopping("loss", patience=9)]}, 3),
    ],
    ids=["plain", "validation", "scheduler", "early stopping"],
)
def test_an_epoch_has_only_the_collectives_that_the_script_needs(one_server, arguments, each):
    (strategy, server), counts = one_server, []
    for epochs in (2, 5):
        with strategy.scope():
            model = mlp()
        before, place = strategy._connection.worker.collectives, strategy._connection.worker.place
        history = model.fit(X, Y, epochs=epochs, verbose=0, **arguments).history
        counts.append(strategy._connection.worker.collectives - before)
        # Seeded streams are keyed by this, and earlier releases made 6 collectives an epoch and 3 around those.
        assert strategy._connection.worker.place - place == 6 * epochs + 3
    assert counts[1] - counts[0] == 3 * each
    assert [epoch.logs["loss"] for epoch in server.status().epochs[-5:]] == history["loss"]
