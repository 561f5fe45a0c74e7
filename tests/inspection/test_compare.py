import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import error, normal

import jmp_rewrite as amp
from jmp_rewrite._inspection import comparison

W, X = normal(0, 64, 64) / 8, normal(1, 64, 64)
loss = lambda w, x: jnp.sum(jnp.tanh(x @ w) @ w)


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(comparison, "_SECONDS_PER_ROUND", 0.002)


def test_it_measures_both_programs_and_donates_nothing():
    half = jax.grad(amp.autocast(loss, dtype="bf16"))
    w = W + 0
    result = amp.compare(functools.partial(jax.jit(half, donate_argnums=0)))(w, x=X)
    assert not w.is_deleted()
    assert result.error == pytest.approx(error(jax.jit(half)(W, X), jax.grad(loss)(W, X)), rel=0.01)
    assert all(
        r.seconds > 0 and r.peak_bytes >= 3 * W.nbytes for r in (result.float32, result.mixed)
    )
    assert "the speed" in str(result) and "<table>" in result._repr_html_()


def test_it_reports_the_rest_if_float32_does_not_fit(monkeypatch):
    compile = jax.stages.Lowered.compile

    def on_a_small_device(lowered):
        if "bf16" not in lowered.as_text():
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return compile(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", on_a_small_device)
    result = amp.compare(loss, dtype="bf16")(W, X)
    assert (result.float32.seconds, result.error) == (None, None) and result.mixed.seconds > 0
    assert "does not fit" in str(result)


@pytest.mark.filterwarnings("ignore:This device")
def test_it_needs_a_half_dtype():
    with pytest.raises(ValueError, match="Pass dtype="):
        amp.compare(loss)(W, X)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(2.51, "2.51 s"), (0.9999, "1 s"), (1234, "1230 s"), (0.251, "251 ms"), (2.5e-5, "25 us")],
)
def test_times_are_printed_in_a_unit_that_fits(seconds, text):
    run = comparison.Run(seconds, 2**20)
    assert f" {text} " in str(comparison.Comparison(amp.Policy(dtype="bf16"), "cpu", run, run, 0.1))
