"""The JAX script. Two copies of a model train in turn, an epoch each: one plainly, and one through heteps."""

import time
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import heteps.jax
from benchmarks.adapters.cases import WIDTHS, Case, Outcome

_OPTIMIZER = optax.adam(optax.cosine_decay_schedule(1e-4, 10_000))


@partial(jax.jit, donate_argnums=(0, 1))
def _step(weights: Any, state: Any, x: Any, y: Any) -> Any:
    def loss_of(weights: Any) -> Any:
        hidden = x
        for kernel, bias in weights:
            hidden = jnp.tanh(logits := hidden @ kernel + bias)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    updates, state = _OPTIMIZER.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


def run(case: Case) -> Outcome:
    strategy, random, examples = heteps.jax.Strategy(), np.random.default_rng(0), case.batches * case.batch
    x, y = random.standard_normal((examples, WIDTHS[0]), np.float32), random.integers(WIDTHS[-1], size=examples)
    plain, through = _start(), _start()
    outcome = Outcome([], [], 0.0, sum(each.size for each in jax.tree.leaves(plain[0])))
    for _ in range(case.epochs):
        started = time.perf_counter()
        for rows in np.arange(examples).reshape(-1, case.batch):
            plain = _step(*plain, x[rows], y[rows])[:2]
        plain[0][0][0].block_until_ready()
        outcome.plain.append(((between := time.perf_counter()) - started) / examples)
        through = strategy.epoch(_step, through[0], through[1], x, y, batch_size=case.batch, shuffle=False)
        through[0][0][0].block_until_ready()
        outcome.heteps.append((time.perf_counter() - between) / examples)
    differences = jax.tree.map(lambda one, other: float(jnp.abs(one - other).max()), plain[0], through[0])
    outcome.difference = max(jax.tree.leaves(differences))
    return outcome


def _start() -> Any:
    draw = jax.nn.initializers.lecun_normal()
    weights = [(draw(jax.random.key(n), shape), jnp.zeros(shape[1])) for n, shape in enumerate(pairwise(WIDTHS))]
    return weights, _OPTIMIZER.init(weights)
