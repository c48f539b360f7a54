"""Leasing by file: each worker opens only the TFRecord files that fall to it.

python examples/tfrecords.py write FOLDER
heteps run --cluster examples/lab.yaml examples/tfrecords.py train FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import heteps

FEATURES = {"image": tf.io.FixedLenFeature([64], tf.float32), "label": tf.io.FixedLenFeature([], tf.int64)}


def write(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    images, labels = load_digits(return_X_y=True)
    for number, rows in enumerate(np.array_split(np.arange(len(labels)), 12)):
        with tf.io.TFRecordWriter(str(folder / f"{number:02}.tfrecord")) as writer:
            for row in rows:
                example = tf.train.Example()
                example.features.feature["image"].float_list.value.extend(images[row] / 16)
                example.features.feature["label"].int64_list.value.append(labels[row])
                writer.write(example.SerializeToString())


def read(path: str) -> Any:
    records = tf.data.TFRecordDataset(path).shuffle(1000).map(lambda text: tf.io.parse_example(text, FEATURES))
    return records.map(lambda record: (record["image"], record["label"]))


def train(folder: Path) -> None:
    strategy = heteps.Strategy()
    with strategy.scope():
        model = keras.Sequential([keras.layers.Dense(1024, activation="relu"), keras.layers.Dense(10, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(strategy.distribute_files(folder.glob("*.tfrecord"), read), batch_size=32, epochs=10)
    if strategy.is_chief:
        print(f"Training accuracy {history.history['accuracy'][-1]:.1%}")


if __name__ == "__main__":
    {"write": write, "train": train}[sys.argv[1]](Path(sys.argv[2]))
