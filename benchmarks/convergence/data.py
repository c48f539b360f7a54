"""The data sets of the convergence benchmark, each as a training part and a held-out part."""

import gzip
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from benchmarks.errors import BenchmarkError
from heteps.errors import HetepsError

SIDE = 14  # of an image, in pixels
CONTEXT = 24  # characters
ALPHABET = 96  # printable ASCII, and one code for the rest
WINDOWS = 16_000  # of text, to train on
HELD_OUT_PARAGRAPH = 10  # one in so many
RATINGS = 100_000
RATINGS_FILES = ("u.data", "ml-100k.inter")  # each line starts with user, film and rating


class Part(NamedTuple):
    """Examples and their labels, in random order."""

    x: NDArray[Any]
    y: NDArray[Any]


@dataclass(frozen=True)
class Folders:
    """Where the data sets are. Without `images`, Keras downloads them."""

    images: Path | None = None
    ratings: Path | None = None


@cache
def images(folders: Folders) -> list[Part]:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), with each square of four pixels averaged."""
    if folder := folders.images:
        names = ("train", "t10k")
        parts = [(_idx(folder, f"{name}-images-idx3", 16), _idx(folder, f"{name}-labels-idx1", 8)) for name in names]
    else:
        import keras

        parts = keras.datasets.fashion_mnist.load_data()
    return [Part((x.reshape(-1, SIDE, 2, SIDE, 2, 1) / np.float32(255)).mean((2, 4)), y) for x, y in parts]


@cache
def text(folders: Folders) -> list[Part]:
    """Windows of characters, each with the characters that follow. Those for training overlap.

    The text is one that every Python has: the language reference behind `help()`, by the Python Software Foundation.
    """
    # Topics quote one another, so a paragraph is taken once, lest it be both trained on and held out.
    everything = (" ".join(paragraph.split()) for _, page in sorted(topics.items()) for paragraph in page.split("\n\n"))
    paragraphs = list(dict.fromkeys(everything))
    train = _windows([paragraph for number, paragraph in enumerate(paragraphs) if number % HELD_OUT_PARAGRAPH])
    train = train[np.random.RandomState(0).permutation(np.linspace(0, len(train) - 1, WINDOWS, dtype=int))]
    held_out = _windows(paragraphs[::HELD_OUT_PARAGRAPH])[::CONTEXT]
    return [Part(part[:, :-1], part[:, 1:]) for part in (train, held_out)]


@cache
def ratings(folders: Folders) -> list[Part]:
    """MovieLens 100K (Harper and Konstan, GroupLens): pairs of a user and a film, with stars. A fifth is held out."""
    found = [path for name in RATINGS_FILES if folders.ratings and (path := folders.ratings / name).is_file()]
    if not found:
        raise BenchmarkError(
            f"The recommender needs MovieLens 100K. Give --ratings the folder that has {' or '.join(RATINGS_FILES)}, "
            "or leave the recommender out with --model."
        )
    rows = np.array(re.findall(r"^(\d+)\s+(\d+)\s+(\d+)", found[0].read_text("utf-8-sig"), re.M), np.int64)
    if len(rows) != RATINGS:
        raise BenchmarkError(f"{found[0]} has {len(rows):,} ratings, and MovieLens 100K has {RATINGS:,}.")
    parts = np.split(np.random.RandomState(0).permutation(rows), [RATINGS * 4 // 5])
    return [Part(part[:, :2], part[:, 2].astype(np.float32)) for part in parts]


def _idx(folder: Path, name: str, header: int) -> NDArray[np.uint8]:
    path = folder / f"{name}-ubyte.gz"
    if not path.is_file():
        raise HetepsError(f"There is no {path}. Give --data the folder with the four .gz files.")
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def _windows(paragraphs: list[str]) -> NDArray[np.int32]:
    codes = np.array([min(ord(character) - ord(" "), ALPHABET - 1) for character in " ".join(paragraphs)], np.int32)
    return sliding_window_view(codes, CONTEXT + 1)
