"""Linear regression with the NumPy client. It needs no TensorFlow.

python examples/numpy_client.py
heteps run --cluster examples/lab.yaml examples/numpy_client.py
"""

import numpy as np

import heteps

random = np.random.default_rng(0)
truth = random.normal(size=(256, 128))
x = random.normal(size=(8000, 256))
y = x @ truth + 1

with heteps.Client() as client:
    client.declare({"w": np.zeros_like(truth), "b": np.zeros(128)}, "sgd", learning_rate=0.05, batch_size=64)
    for _ in range(5):
        weights = client.pull()
        for rows in client.batches(len(x)):
            error = x[rows] @ weights["w"] + weights["b"] - y[rows]
            weights = client.push({"w": x[rows].T @ error / len(rows), "b": error.mean(axis=0)})
    distance = np.abs(client.pull()["w"] - truth).max()
    if client.is_chief:
        print(f"The furthest weight is {distance:.1e} from the truth.")
    if distance > 0.01:
        raise SystemExit("The training did not converge.")
