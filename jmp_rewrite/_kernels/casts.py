"""The casts that the rewrite inserts."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad, batching, mlir


def cast(x: Any, dtype: np.dtype, weak_type: bool = False) -> Any:
    return primitives.convert_element_type_p.bind(
        x, new_dtype=dtype, weak_type=weak_type, sharding=None
    )


def _saturate(x: Any, *, dtype: np.dtype) -> Any:
    limit = np.float32(jnp.finfo(dtype).max)
    return cast(lax.select(lax.is_finite(x), jnp.clip(x, -limit, limit), x), dtype)


# Casts float32 to half, and keeps finite values finite, such as a mask's `finfo.min`. Its
# derivative is that of a plain cast, and it can be transposed.
saturating_cast_p = Primitive("saturating_cast")
saturating_cast_p.def_impl(_saturate)
saturating_cast_p.def_abstract_eval(lambda x, *, dtype: x.update(dtype=dtype, weak_type=False))
mlir.register_lowering(saturating_cast_p, mlir.lower_fun(_saturate, multiple_results=False))
batching.defvectorized(saturating_cast_p)
ad.defjvp(saturating_cast_p, lambda tangent, _, *, dtype: cast(tangent, dtype))
ad.primitive_transposes[saturating_cast_p] = lambda ct, x, *, dtype: [
    None if isinstance(ct, ad.Zero) else cast(ct, x.aval.dtype)
]
