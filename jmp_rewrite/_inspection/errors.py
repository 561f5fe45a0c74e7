"""How far a function's outputs are from float32's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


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
            wide = np.promote_types(e.dtype, np.float32)
            ours, theirs = np.asarray(a, wide).ravel(), np.asarray(e, wide).ravel()
            with np.errstate(invalid="ignore", over="ignore"):
                distance, norm = distance + _squares(ours - theirs), norm + _squares(theirs)
        elif e.size and (jnp.issubdtype(e.dtype, jnp.integer) or e.dtype == bool):
            wrong = max(wrong, float(np.mean(np.asarray(a) != np.asarray(e))))
    if distance == 0:
        return wrong
    return max(wrong, math.sqrt(distance / norm)) if math.isfinite(distance) and norm else math.inf


def _squares(x: np.ndarray) -> float:
    """Summed in float64, to which `einsum` converts a little at a time."""
    return float(np.einsum("i,i", x, x.conj(), dtype=np.result_type(x, np.float64)).real)


def all_finite(outputs: Sequence[jax.Array]) -> bool:
    floats = (x for x in outputs if jnp.issubdtype(x.dtype, jnp.inexact))
    return all(np.isfinite(np.asarray(x)).all() for x in floats)
