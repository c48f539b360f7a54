"""Trains 784-128-10 on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research).

heteps run --cluster examples/lab.yaml examples/fashion_mnist.py --data /usr/share/datasets/fashion-mnist
"""

import argparse
import gzip
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

import heteps

Part = tuple[NDArray[np.float32], NDArray[np.uint8]]


def load(folder: Path | None) -> list[Part]:
    """The training and test parts, from a folder of the four original files, else from Keras's download."""

    def read(name: str, header: int) -> NDArray[np.uint8]:
        assert folder
        path = folder / f"{name}-ubyte.gz"
        if not path.is_file():
            raise heteps.HetepsError(f"There is no {path}. Give --data the folder with the four .gz files.")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    if folder:
        parts = [(read(f"{part}-images-idx3", 16), read(f"{part}-labels-idx1", 8)) for part in ("train", "t10k")]
    else:
        parts = keras.datasets.fashion_mnist.load_data()
    return [((images.reshape(-1, 784) / 255).astype(np.float32), labels) for images, labels in parts]


def build(optimizer: str) -> Any:
    model = keras.Sequential(
        [keras.Input((784,)), keras.layers.Dense(128, activation="relu"), keras.layers.Dense(10, activation="softmax")]
    )
    model.compile(
        optimizer=keras.optimizers.Adam(1e-3) if optimizer == "adam" else keras.optimizers.SGD(0.02, momentum=0.9),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="such as the folder of Debian's dataset-fashion-mnist")
    parser.add_argument("--optimizer", choices=["adam", "momentum"], default="adam")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train, test = load(arguments.data)

    keras.utils.set_random_seed(arguments.seed)
    strategy = heteps.Strategy()
    with strategy.scope():
        model = build(arguments.optimizer)
    model.fit(*train, batch_size=64, epochs=arguments.epochs)
    if strategy.is_chief:
        print(f"Test accuracy {model.evaluate(*test, verbose=0)[1]:.2%}")


if __name__ == "__main__":
    main()
