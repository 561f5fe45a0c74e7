"""How far a function's outputs are from float32's."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np


def output_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The larger of two: the distance between all floating outputs over their norm, which is
    infinite if one is not finite, and the share of wrong elements in an integer or boolean one.
    """
    distance = norm = wrong = 0.0
    for a, e in zip(actual, expected, strict=True):
        if jnp.issubdtype(e.dtype, jnp.inexact):
            wide = np.asarray(e).astype(complex if jnp.iscomplexobj(e) else float)
            with np.errstate(invalid="ignore"):
                distance += np.sum(np.abs(np.asarray(a).astype(wide.dtype) - wide) ** 2)
            norm += np.sum(np.abs(wide) ** 2)
        elif e.size and (jnp.issubdtype(e.dtype, jnp.integer) or e.dtype == bool):
            wrong = max(wrong, float(np.mean(np.asarray(a) != np.asarray(e))))
    if distance == 0:
        return wrong
    return max(wrong, math.sqrt(distance / norm)) if math.isfinite(distance) and norm else math.inf


def all_finite(outputs: Sequence[Any]) -> bool:
    floats = (x for x in outputs if jnp.issubdtype(x.dtype, jnp.inexact))
    return all(np.isfinite(np.asarray(x)).all() for x in floats)
