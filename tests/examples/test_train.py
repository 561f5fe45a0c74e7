import re

import jax
import numpy as np
import pytest

import jmp_rewrite as amp
from jmp_rewrite.examples import text, train


def read_table(output):
    """Maps each precision to its accuracy in percent, loss, skipped steps and final scale."""
    rows = (re.split(r"\s{2,}", line) for line in output.splitlines() if "%" in line)
    return {name: (float(accuracy[:-1]), *rest) for name, accuracy, *rest in rows}


def test_half_precision_is_within_a_point_of_float32(capsys, tmp_path):
    train.main(["--text-steps", "0", "--plot", str(tmp_path / "curves.png")])
    output = capsys.readouterr()
    table = read_table(output.out)
    assert list(table) == ["float32", "bfloat16", "float16 + scaling"]
    assert table["float32"][0] > 97
    assert all(abs(row[0] - table["float32"][0]) <= 1 for row in table.values())
    _, _, skipped, scale = table["float16 + scaling"]
    assert 0 < int(skipped) < 20 and float(scale) > 2**15
    assert "600/600" in output.err
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_only_scaled_float16_survives_tiny_gradients(capsys):
    train.main(["--text-steps", "0", "--loss-weight", "1e-6"])
    accuracy = {name: row[0] for name, row in read_table(capsys.readouterr().out).items()}
    assert accuracy["float32"] > 97
    assert accuracy["float16"] < 40
    assert abs(accuracy["float16 + scaling"] - accuracy["float32"]) <= 1


@pytest.mark.extended
def test_the_transformer_learns_and_its_half_cache_matches_a_whole_pass():
    params, test_loss = text.train(amp.Policy(dtype="bfloat16"), steps=40)
    assert test_loss < 3  # Guessing gives 4.85.
    line = text.generate(params, "The ")
    assert line.startswith("The ") and len(line) == text.LENGTH
    assert jax.jit(text.CONFIG.model.loss)(params, np.array([list(line.encode())])) < test_loss


@pytest.mark.parametrize(
    "argv",
    [
        ["--steps", "0"],
        ["--text-steps", "-1"],
        ["--loss-weight", "0"],
        ["--loss-weight", "nan"],
        ["--plot", "no/such/directory/curves.png"],
        ["--plot", "curves.txt"],
    ],
)
def test_bad_flags_are_refused_before_training(argv, capsys):
    with pytest.raises(SystemExit):
        train.main(argv)
    assert f"error: {argv[0]}" in capsys.readouterr().err
