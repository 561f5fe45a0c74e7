"""The casts that the rewrite inserts, and the product that accumulates into float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad, batching, mlir


def cast(x: Any, dtype: np.dtype, weak_type: bool = False) -> Any:
    return primitives.convert_element_type_p.bind(
        x, new_dtype=dtype, weak_type=weak_type, sharding=None
    )


def saturating_cast(x: Any, dtype: np.dtype) -> Any:
    """Casts float32 to half, keeping finite values finite, such as a mask's `finfo.min`.

    Its derivative is that of a plain cast, and it can be transposed.
    """
    return _saturating_cast_p.bind(x, dtype=dtype)


def _saturate(x: Any, *, dtype: np.dtype) -> Any:
    limit = np.float32(jnp.finfo(dtype).max)
    return cast(lax.select(lax.is_finite(x), jnp.clip(x, -limit, limit), x), dtype)


_saturating_cast_p = Primitive("saturating_cast")
_saturating_cast_p.def_impl(_saturate)
_saturating_cast_p.def_abstract_eval(lambda x, *, dtype: x.update(dtype=dtype, weak_type=False))
mlir.register_lowering(_saturating_cast_p, mlir.lower_fun(_saturate, multiple_results=False))
batching.defvectorized(_saturating_cast_p)
ad.defjvp(_saturating_cast_p, lambda tangent, _, *, dtype: cast(tangent, dtype))
ad.primitive_transposes[_saturating_cast_p] = lambda ct, x, *, dtype: [
    None if isinstance(ct, ad.Zero) else cast(ct, x.aval.dtype)
]


def float32_product(product: Callable[..., Any], lhs: Any, rhs: Any, *rest: Any) -> Any:
    """A product of half operands that returns float32, and whose derivatives are half products.

    Left to JAX, its backward products would multiply a float32 cotangent by a half operand.
    """
    float32 = np.dtype("float32")

    @jax.custom_jvp
    def accumulate_in_float32(*operands: Any) -> Any:
        return product(float32, *operands)

    @functools.partial(accumulate_in_float32.defjvp, symbolic_zeros=True)
    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        terms = [
            cast(product(tangent.dtype, *primals[:i], tangent, *primals[i + 1 :]), float32)
            for i, tangent in enumerate(tangents[:2])
            if not isinstance(tangent, SymbolicZero)
        ]
        return accumulate_in_float32(*primals), functools.reduce(lax.add, terms)

    return accumulate_in_float32(lhs, rhs, *rest)
