"""Real text that every Python has: the language reference behind `help()`, by the Python Software Foundation."""

from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

CONTEXT = 16
ALPHABET = 96  # printable ASCII, and one code for the rest
TRAINING_WINDOWS = 40_000
HELD_OUT = 10  # one paragraph in so many

Part = tuple[NDArray[Any], NDArray[Any]]


def load() -> list[Part]:
    """Windows of characters, each with the characters that follow. Those for training overlap."""
    # Topics quote one another, so a paragraph is taken once, lest it be both trained on and held out.
    everything = (" ".join(paragraph.split()) for _, text in sorted(topics.items()) for paragraph in text.split("\n\n"))
    paragraphs = list(dict.fromkeys(everything))
    train = _windows([paragraph for number, paragraph in enumerate(paragraphs) if number % HELD_OUT])
    train = train[np.linspace(0, len(train) - 1, TRAINING_WINDOWS, dtype=int)]
    return [(part[:, :-1], part[:, 1:]) for part in (train, _windows(paragraphs[::HELD_OUT])[::CONTEXT])]


def _windows(paragraphs: list[str]) -> NDArray[np.int32]:
    codes = np.array([min(ord(character) - ord(" "), ALPHABET - 1) for character in " ".join(paragraphs)], np.int32)
    return sliding_window_view(codes, CONTEXT + 1)
