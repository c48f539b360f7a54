"""A recommender on MovieLens ratings, with its tables on the servers.

heteps run --cluster examples/lab.yaml examples/movielens.py FOLDER

FOLDER is an unpacked MovieLens set, such as ml-100k. GroupLens collected those, and their licence does not let us
ship one: see https://grouplens.org/datasets/movielens/.
"""

import re
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np

import heteps

FILES = ("u.data", "ratings.dat", "ratings.csv", "ml-100k.inter")  # each line starts with user, film and rating

folder = Path(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
path = next((folder / name for name in FILES if (folder / name).exists()), None)
if path is None:
    sys.exit(f"{folder} has none of {', '.join(FILES)}. Name the folder of an unpacked MovieLens set.")
ratings = np.fromregex(
    path, re.compile(r"^(\d+)\W+(\d+)\W+([\d.]+)", re.M), [("user", "i8"), ("film", "i8"), ("stars", "f4")], "utf-8-sig"
)
np.random.default_rng(0).shuffle(ratings)
train, test = np.split(ratings, [len(ratings) * 4 // 5])


def inputs(rows: Any) -> dict[str, Any]:
    return {"user": rows["user"], "film": rows["film"]}


strategy = heteps.Strategy()
with strategy.scope():
    ids = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "film")}
    # With no input_dim, the ids need no renumbering.
    tastes = [heteps.Embedding(None, 32, name=f"{name}_taste")(ids[name]) for name in ids]
    biases = [heteps.Embedding(None, 1, "zeros", name=f"{name}_bias")(ids[name]) for name in ids]
    match = keras.layers.Dot(1)([keras.layers.ActivityRegularization(l2=0.1)(taste) for taste in tastes])
    model = keras.Model(ids, keras.layers.Add()([match, *biases]) + float(train["stars"].mean()))
    model.compile(keras.optimizers.Adagrad(0.1, initial_accumulator_value=1e-5), "mse")
model.fit(inputs(train), train["stars"], batch_size=256, epochs=8)

if strategy.is_chief:
    plain = strategy.to_keras(model)
    plain.save("movielens.keras")  # it loads without heteps
    errors = plain.predict(inputs(test), batch_size=4096, verbose=0)[:, 0].clip(0.5, 5) - test["stars"]
    print(f"Test RMSE {np.sqrt(np.mean(errors**2)):.4f} on {len(test):,} ratings")
