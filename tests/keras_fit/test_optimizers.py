"""One worker equals plain Keras, in weights, optimizer state and history."""

import pytest
from keras.optimizers import SGD, Adam, AdamW, schedules

from tests.keras_fit.models import assert_trains_like_keras, mlp


def without_bias_decay():
    optimizer = AdamW(0.01, weight_decay=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


STOCK = {
    "sgd": lambda: SGD(0.05),
    "momentum": lambda: SGD(0.02, momentum=0.9),
    "adam": Adam,
    "adamw": lambda: AdamW(weight_decay=0.1),
}
SETTINGS = {
    "by name": lambda: "adamw",
    "nesterov": lambda: SGD(0.02, momentum=0.8, nesterov=True),
    "amsgrad": lambda: Adam(0.01, beta_1=0.7, beta_2=0.9, epsilon=1e-3, amsgrad=True),
    "weight_decay": lambda: SGD(0.05, momentum=0.5, weight_decay=0.1),
    "exclusions": without_bias_decay,
    "clipnorm": lambda: SGD(0.1, clipnorm=0.1),
    "clipvalue": lambda: SGD(0.1, clipvalue=0.01),
    "global_clipnorm": lambda: SGD(0.1, global_clipnorm=0.1),
    "loss_scale_factor": lambda: SGD(0.1, loss_scale_factor=128.0),
    "schedule": lambda: SGD(schedules.CosineDecay(0.05, 90), momentum=0.9, weight_decay=0.01),
}


def hundred_steps(strategy, optimizer):
    """70 examples at batch 16: five steps an epoch, the last of 6."""
    _, model = assert_trains_like_keras(strategy, lambda: mlp(optimizer()), epochs=20)
    assert model.optimizer.iterations.numpy() == 100


@pytest.mark.parametrize("servers", ["one_server", "three_servers"])
@pytest.mark.parametrize("name", STOCK)
def test_stock_optimizer(request, servers, name):
    strategy, first = request.getfixturevalue(servers)
    hundred_steps(strategy, STOCK[name])
    held = [server["bytes"] for server in first.status()["servers"]]
    assert len(held) == {"one_server": 1, "three_servers": 3}[servers]
    assert all(held)


@pytest.mark.parametrize("name", SETTINGS)
def test_optimizer_setting(three_servers, name):
    strategy, first = three_servers
    hundred_steps(strategy, SETTINGS[name])
    assert all(server["bytes"] for server in first.status()["servers"])
