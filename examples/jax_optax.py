"""Classifies scikit-learn's handwritten digits in plain JAX, with optax.

Only the lines with `heteps` or `strategy` differ from a script for one machine.

heteps run --workers 3 examples/jax_optax.py
"""

import math
from itertools import pairwise
from typing import Any

import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import heteps.jax

EPOCHS, BATCH = 20, 32
Params = list[dict[str, jax.Array]]

images, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(images / 16, labels, test_size=0.2, random_state=0)
optimizer = optax.adamw(optax.cosine_decay_schedule(0.01, EPOCHS * math.ceil(len(x) / BATCH)))


def predict(params: Params, x: Any) -> Any:
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


@jax.jit
def step(params: Params, state: Any, x: Any, y: Any) -> tuple[Params, Any, jax.Array]:
    def loss_of(params: Params) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(predict(params, x), y).mean()

    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, loss


strategy = heteps.jax.Strategy()
params = [
    {"kernel": jax.nn.initializers.he_normal()(jax.random.key(number), shape), "bias": jax.numpy.zeros(shape[1])}
    for number, shape in enumerate(pairwise([64, 128, 64, 10]))
]
state = optimizer.init(params)
for _ in range(EPOCHS):
    params, state = strategy.epoch(step, params, state, x, y, batch_size=BATCH)

if strategy.is_chief:
    print(f"Test accuracy {(predict(params, test_x).argmax(1) == test_y).mean():.1%}.")
