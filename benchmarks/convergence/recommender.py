"""The recommender of `examples/movielens.py` in NumPy, whose embedding tables the simulated servers hold."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from benchmarks.convergence.data import Part
from heteps.optimizers.kernels import Floats
from heteps.optimizers.rule import Optimizer
from heteps.protocol.layout import Variable
from heteps.tables.initial import Initial
from heteps.tables.keys import Keys, summed
from heteps.tables.spec import Table
from heteps.testing.models import Indices, SimulatedModel
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Stager, Update

WIDTH = 32
PENALTY = 0.1  # on the square of each taste that an example reads
MOST_IDS = 2000
# Each table's name and width, and the column of an example that holds its key.
TABLES = (("user_taste", WIDTH, 0), ("film_taste", WIDTH, 1), ("user_bias", 1, 0), ("film_bias", 1, 1))


class Recommender(SimulatedModel):
    """A matrix factorisation: a rating is the mean rating, plus two biases, plus the product of two tastes."""

    def __init__(self, train: Part, rule: Optimizer, rate: Callable[[int], float], seed: int) -> None:
        # A job needs one dense variable. In Keras, each table has one that stands for it.
        super().__init__([Variable("anchor", (1,), "float32", 4, rule.spec())])
        self._train, self._rate, self._mean = train, rate, train.y.mean()
        self.tables = []
        for number, (name, width, _) in enumerate(TABLES):
            initial = Initial("uniform", 0.0, 0.05 if width > 1 else 0.0, seed * len(TABLES) + number)
            self.tables.append(Table(f"0.{number}", name, width, initial, MOST_IDS, rule_spec=rule.spec(), optimizer=0))

    def keys(self, indices: Indices) -> list[Keys]:
        return [self._train.x[indices, column] for _, _, column in TABLES]

    def step(self, exchange: Stager, indices: Indices, rows: list[Floats], iteration: int, *, first: bool) -> Update:
        found = zip(self.tables, self.keys(indices), self.gradients(rows, self._train.y[indices]), strict=True)
        pushed = [(table, *summed([(keys, gradient)])) for table, keys, gradient in found]
        return Update(self._rate(iteration), len(indices), rows=pushed)

    def gradients(self, rows: list[Floats], stars: Floats) -> list[Floats]:
        """Of the mean squared error and the penalty, for the rows of each table."""
        user, film, _, _ = rows
        error = self._error(rows, stars)[:, None]
        halves = (error * film + PENALTY * user, error * user + PENALTY * film, error, error)
        return [half * np.float32(2 / len(stars)) for half in halves]

    def loss(self, weights: Mapping[str, Floats], part: Part) -> float:
        """The mean squared error, without the penalty."""
        rows = [weights[name][part.x[:, column]] for name, _, column in TABLES]
        return float(np.mean(self._error(rows, part.y) ** 2))

    @contextmanager
    def showing(self, buffers: Buffers) -> Iterator[Any]:
        yield {}

    def _error(self, rows: list[Floats], stars: Floats) -> Floats:
        user, film, user_bias, film_bias = rows
        error: Floats = self._mean + (user * film).sum(1) + user_bias[:, 0] + film_bias[:, 0] - stars
        return error
