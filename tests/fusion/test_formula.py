"""The identities that fusing rests on, each on random cases."""

import contextlib
import operator

import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from jmp_rewrite._fuse.conditions import Index
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._ir import build
from jmp_rewrite._kernels.attention.steps import Bias, Formula, Hide, Refused, Scale, Shift, Tanh

seeded = settings(max_examples=200, deadline=None, derandomize=True, database=None)
RNG = np.random.default_rng(0)
SCORES, BIAS = 3 * RNG.standard_normal((2, 12, 12))
KEPT = (RNG.random((2, 12, 12)) < 0.7) | np.eye(12, dtype=bool)

steps = st.one_of(
    st.builds(Scale, st.sampled_from([0.125, 0.7, 3.0])),
    st.builds(Shift, st.sampled_from([-2.0, 40.0, 1e6])),
    st.just(Tanh()),
    st.just(Bias()),
    st.builds(
        Hide,
        st.sampled_from([-np.inf, -1e30, -1e9, -1e4]),
        st.booleans(),
        array_count=st.just(1),
    ),
)


def apply(scores, step, position):
    match step:
        case Scale(factor):
            return scores * factor
        case Shift(amount):
            return scores + amount
        case Bias():
            return scores + BIAS
        case Hide(fill, additive):
            return np.where(KEPT[position % 2], scores, scores + fill if additive else fill)
    return np.tanh(scores)


@seeded
@given(st.lists(steps, max_size=5))
def test_rows_that_keep_a_key_get_the_weights_of_the_steps(chain):
    expected, position = SCORES, 0
    for step in chain:
        expected, position = apply(expected, step, position), position + step.array_count
    with contextlib.suppress(Refused):
        form = Formula.of(chain)
        scores = form.scale * SCORES
        scores = form.cap * np.tanh(scores / form.cap) if form.cap else scores
        scores = scores + sum(factor * BIAS for _, factor in form.biases)
        scores = np.where(KEPT[[i % 2 for i in form.mask_arrays]].all(0), scores, -np.inf)
        np.testing.assert_allclose(softmax(scores, -1), softmax(expected, -1), atol=1e-9)


@seeded
@given(st.floats(-(2.0**100), -(2.0**14), width=32), st.floats(-0.99, 0.99))
def test_an_addition_swallows_what_it_is_said_to(fill, share):
    (mask,) = Formula.of([Hide(fill, additive=True)]).masks
    assert np.float32(share * mask.swallows) + np.float32(fill) == np.float32(fill)


ROWS, KEYS = 5, 6
indices = st.sampled_from(
    [
        lambda xp: xp.arange(ROWS)[:, None],
        lambda xp: xp.arange(KEYS)[None],
        lambda xp: xp.arange(KEYS + 3)[None, 3:] - xp.arange(ROWS)[:, None],
        lambda xp: -xp.arange(1)[:, None],
        lambda xp: np.arange(2, KEYS + 2)[None],
        lambda xp: (xp.arange(KEYS, dtype="uint8") - xp.uint8(2))[None].astype("int32"),
    ]
)
comparisons = st.builds(
    lambda op, a, b, n: lambda xp: op(xp.asarray(a(xp)), b(xp) + n),
    st.sampled_from([operator.lt, operator.le, operator.gt, operator.ge]),
    indices,
    indices,
    st.integers(-3, 3),
)
constants = st.builds(
    lambda rows, k, flip: lambda xp: xp.asarray(np.tri(rows, KEYS, k, bool) ^ flip),
    st.sampled_from([1, ROWS]),
    st.integers(-2, 3),
    st.booleans(),
)
formulas = st.recursive(
    comparisons | constants,
    lambda inner: st.builds(
        lambda op, a, b: lambda xp: op(a(xp), b(xp)),
        st.sampled_from([operator.and_, operator.or_, operator.xor, lambda a, b: a & ~b]),
        inner,
        inner,
    ),
    max_leaves=3,
)


@seeded
@given(formulas)
def test_a_mask_that_is_read_as_bounds_is_those_bounds(formula):
    graph = build.trace(lambda: [jnp.where(formula(jnp), 0.0, -1e9)], [])
    choice = Masks({}).two_valued(graph.outputs[0], (ROWS, KEYS))
    if choice and all(isinstance(c, Index) for c in choice.conditions):
        row, key = np.indices((ROWS, KEYS))
        holds = np.ones((ROWS, KEYS), bool)
        for (a, b), offset in choice.conditions:
            holds &= a * row + b * key + offset >= 0
        expected = np.broadcast_to(np.where(formula(np), 0.0, -1e9), (ROWS, KEYS))
        np.testing.assert_array_equal(np.where(holds, choice.on, choice.off), expected)
