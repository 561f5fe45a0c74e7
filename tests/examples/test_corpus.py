"""The text that the fine-tuning example learns."""

import numpy as np
import pytest

from jmp_rewrite.examples import corpus

TEXT = "Café\n\nnaïve\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_is_the_same_from_any_editor(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert corpus.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize("data", [TEXT.encode("cp1252"), TEXT.encode("utf-16"), b"a\0b\0"])
def test_another_encoding_is_refused(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match="not plain text in UTF-8"):
        corpus.read_text(tmp_path / "text")


@pytest.mark.parametrize("start", [[], [-1]])
def test_rows_begin_with_the_start_tokens_and_share_none_of_the_text(start):
    rows = corpus.split_rows(range(101), 4, 3, start)
    assert rows.test.shape == (3, 5) and rows.train.dtype == np.int32
    starts, text = np.hsplit(np.vstack(rows), [len(start)])
    assert (starts == start).all() and (np.diff(text) == 1).all()
    assert sorted(text.ravel()) == list(range(100))


@pytest.mark.parametrize("size", [1, 3, 21])
def test_each_epoch_has_every_row_once_in_a_new_order(size):
    rows = corpus.Dataset(np.zeros((0, 1)), np.arange(7)[:, None])
    epochs = np.vstack([rows.batch(step + 1, size) for step in range(21 // size)]).reshape(3, 7)
    assert (np.sort(epochs) == range(7)).all() and len(np.unique(epochs, axis=0)) == 3
