"""The text to learn: reading it, cutting it into rows, and the order of the batches."""

from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np


class Dataset(NamedTuple):
    """Each row has the inputs, and one more token to predict."""

    test: np.ndarray
    train: np.ndarray

    def batch(self, step: int, size: int) -> np.ndarray:
        """Steps count from 1, and each epoch has its own order. A resume needs only the step."""
        epochs, positions = np.divmod(np.arange((step - 1) * size, step * size), len(self.train))
        orders = {e: np.random.default_rng(e).permutation(len(self.train)) for e in set(epochs)}
        return self.train[[orders[e][i] for e, i in zip(epochs, positions, strict=True)]]


def python_manual() -> str:
    """The language reference that `help()` shows, which ships with Python."""
    paragraphs = (p for name in sorted(topics) for p in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))  # Topics overlap, and would leak into the test.


def read_text(path: Path) -> str:
    """Without a byte order mark, and with any system's line ends as `\\n`."""
    refusal = f"--text {path} is not plain text in UTF-8. Save it as that"
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{refusal}: byte {error.start:,} is not valid.") from None
    if "\0" in text:
        raise ValueError(f"{refusal}: it has null bytes, as UTF-16 and binary files do.")
    return text


def split_rows(
    tokens: Sequence[int], length: int, test_rows: int, start: Sequence[int] = ()
) -> Dataset:
    """Rows of `length` inputs, each of which begins with the tokens `start`."""
    if (width := length + 1 - len(start)) < 1:
        raise ValueError(f"--length must be at least {len(start)}, for the model's start tokens.")
    if (count := len(tokens) // width) <= test_rows:
        raise ValueError(
            f"The text has {len(tokens):,} tokens, and rows of {length} need at least "
            f"{(test_rows + 1) * width:,}. Give more --text or a shorter --length."
        )
    rows = np.hstack([np.tile(start, (count, 1)), np.reshape(tokens[: count * width], (count, -1))])
    shuffled = np.random.default_rng(0).permutation(rows.astype(np.int32))
    return Dataset(shuffled[:test_rows], shuffled[test_rows:])
