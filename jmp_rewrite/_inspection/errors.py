"""How far a function's outputs are from float32's."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_CHUNK = 2**13  # Elements. A whole gradient in float64 would cost more than computing it.


class Batch(NamedTuple):
    program: int  # Its position. Batches of the same shapes have the same, which is compiled once.
    arguments: list[jax.Array]
    expected: list[jax.Array]  # The outputs in float32.


def output_error(actual: Sequence[jax.Array], expected: Sequence[jax.Array]) -> float:
    """The larger of two: the distance between all floating outputs over their norm, which is
    infinite if one is not finite, and the share of wrong elements in an integer or boolean one.
    """
    distance = norm = wrong = 0.0
    for a, e in zip(actual, expected, strict=True):
        if jnp.issubdtype(e.dtype, jnp.inexact):
            for ours, theirs in zip(_wide_chunks(a), _wide_chunks(e), strict=True):
                with np.errstate(invalid="ignore"):
                    distance += _squares(ours - theirs)
                norm += _squares(theirs)
        elif e.size and (jnp.issubdtype(e.dtype, jnp.integer) or e.dtype == bool):
            wrong = max(wrong, float(np.mean(np.asarray(a) != np.asarray(e))))
    if distance == 0:
        return wrong
    return max(wrong, math.sqrt(distance / norm)) if math.isfinite(distance) and norm else math.inf


def _wide_chunks(x: jax.Array) -> Iterator[np.ndarray]:
    flat, wide = np.asarray(x).ravel(), complex if jnp.iscomplexobj(x) else float
    return (flat[i : i + _CHUNK].astype(wide) for i in range(0, flat.size, _CHUNK))


def _squares(x: np.ndarray) -> float:
    return float(np.vdot(x, x).real)


def all_finite(outputs: Sequence[jax.Array]) -> bool:
    floats = (x for x in outputs if jnp.issubdtype(x.dtype, jnp.inexact))
    return all(np.isfinite(np.asarray(x)).all() for x in floats)
