"""The workers of one case, on the NumPy client."""

import sys

import numpy as np

from benchmarks.prediction import network
from benchmarks.prediction.cases import BATCH, CASES
from benchmarks.prediction.forks import become_workers
from benchmarks.prediction.pace import Pace
from heteps import Client

case = CASES[sys.argv[1]]
become_workers(case)
pace, constant = Pace(case) if case.speeds else None, np.ones(case.parameters, np.float32)
with Client() as client:
    weights = client.declare({"w": constant}, "adam", batch_size=BATCH)
    for steps in (case.warm_up, case.steps):
        for rows in client.batches(case.examples(steps)):
            if pace:
                pace(len(rows))
            weights = client.push({"w": constant if pace else network.gradient(weights["w"], len(rows))})
