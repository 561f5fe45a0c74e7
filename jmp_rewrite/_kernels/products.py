"""Products of half operands whose derivatives are such products too, whatever they return.

Left to JAX, the backward products of one that returns float32 multiply float32 by half, and a
weight's gradient is rounded to half on its way to float32.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal, Primitive
from jax.interpreters import ad

from jmp_rewrite import _compat, _primitives
from jmp_rewrite._kernels import float8, product_forms
from jmp_rewrite._kernels.casts import cast


@dataclasses.dataclass(frozen=True)
class Product:
    """A matmul or convolution, apart from its operands and its result's dtype."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    half: np.dtype
    mapped: tuple[tuple[tuple[int | None, ...], Any], ...] = ()  # Each `vmap` around it.
    quantized: tuple[np.dtype, ...] = ()  # The operands' float8 dtypes, if they have any.

    def __call__(self, dtype: np.dtype, *operands: Any) -> Any:
        params: dict[str, Any] = dict(self.params, precision=None, preferred_element_type=dtype)
        if float8.COTANGENTS in self.quantized:  # The default accumulates in fewer bits.
            params["precision"] = (lax.Precision.HIGHEST,) * 2
        fun = functools.partial(self.primitive.bind, **params)
        if self.quantized:
            fun = functools.partial(
                float8.multiply, fun, params["dimension_numbers"], self.quantized
            )
        for in_axes, spmd_name in self.mapped:
            fun = jax.vmap(fun, in_axes, spmd_axis_name=spmd_name)
        return fun(*operands)

    def unquantized(self) -> "Product":
        return dataclasses.replace(self, quantized=())

    def rounded(self, x: Any) -> Any:
        return x if x.dtype == self.half else cast(x, self.half)


def multiply(
    *operands: Any, product: Product, dtype: np.dtype, expanded: bool = False, **_: Any
) -> list[Any]:
    """Binds JAX's own primitive, which checkpoint policies look for, on half operands."""
    if product.quantized:
        return [half_product_p.bind(*operands, product=product, dtype=dtype)]
    result = product_forms.marked(product.primitive, product(dtype, *operands), operands, expanded)
    return [result if dtype == product.half else _with_half_tangent(product, result, *operands)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_half_tangent(product: Product, result: Any, *operands: Any) -> Any:
    return result


@functools.partial(_with_half_tangent.defjvp, symbolic_zeros=True)
def _half_tangent(product: Product, primals: Any, tangents: Any) -> tuple[Any, Any]:
    result, *operands = primals
    tangent = _tangent(operands, tangents[1:], product=product, dtype=result.dtype)
    return _with_half_tangent(product, *primals), tangent


def _tangent(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    terms = [
        half_product_p.bind(*operands[:i], tangent, *operands[i + 1 :], **params)
        for i, tangent in enumerate(tangents[:2])
        if not isinstance(tangent, SymbolicZero | ad.Zero)
    ]
    return functools.reduce(lax.add, terms)


def _compute(lhs: Any, rhs: Any, *rest: Any, product: Product, dtype: np.dtype) -> Any:
    result = product(dtype, product.rounded(lhs), product.rounded(rhs), *rest)
    return (
        result if product.quantized else product_forms.marked(product.primitive, result, (lhs, rhs))
    )


@_compat.cache_traces
def _abstract_eval(*avals: Any, **params: Any) -> Any:
    jaxpr, _ = _compat.trace_flat(lambda *operands: [_compute(*operands, **params)], avals)
    return jaxpr.outvars[0].aval


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return half_product_p.bind(*primals, **params), _tangent(primals, tangents, **params)


def _transpose(cotangent: Any, *operands: Any, product: Product, dtype: np.dtype) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    i = int(ad.is_undefined_primal(operands[1]))
    linear, rest = operands[i].aval, operands[2:]

    def pull_back(cotangent: Any, other: Any, *rest: Any) -> Sequence[Any]:
        def fun(x: Any) -> Any:
            return product.unquantized()(linear.dtype, *((other, x) if i else (x, other)), *rest)

        return jax.linear_transpose(fun, linear)(cotangent)

    # JAX's own backward product, traced at the gradient's dtype and then given half operands.
    factors = [product.rounded(x) for x in (cotangent, operands[1 - i])]
    avals = [jax.typeof(x).update(dtype=linear.dtype) for x in factors]
    jaxpr, consts = _compat.trace_flat(pull_back, [*avals, *map(jax.typeof, rest)])
    env: dict[Any, Any] = dict(zip(jaxpr.invars, [*consts, *factors, *rest], strict=True))
    from_cotangent = [jaxpr.invars[len(consts)]]
    for eqn in jaxpr.eqns:
        is_cotangent = [v in from_cotangent for v in eqn.invars]
        from_cotangent += eqn.outvars if any(is_cotangent) else []
        inputs = [v.val if isinstance(v, Literal) else env[v] for v in eqn.invars]
        if "preferred_element_type" in eqn.params:
            backward = Product(eqn.primitive, tuple(eqn.params.items()), product.half)
            if product.quantized:
                other = product.quantized[1 - i]
                dtypes = (float8.of_cotangent_times(other) if c else other for c in is_cotangent)
                backward = dataclasses.replace(backward, quantized=tuple(dtypes))
            results = multiply(*inputs, product=backward, dtype=linear.dtype)
        else:
            results = _compat.bind(eqn.primitive, inputs, eqn.params)
        env.update(zip(eqn.outvars, results, strict=True))
    gradient = env[jaxpr.outvars[0]]
    return [gradient if n == i else None for n in range(len(operands))]


def _batch(axis: Any, operands: Any, dims: Any, *, product: Product, dtype: np.dtype) -> Any:
    if all(dim is None for dim in dims):
        return half_product_p.bind(*operands, product=product, dtype=dtype), None
    product = dataclasses.replace(product, mapped=(*product.mapped, (tuple(dims), axis.spmd_name)))
    return half_product_p.bind(*operands, product=product, dtype=dtype), 0


# Rounds its first two operands, and returns `dtype`. Each one's gradient has that one's dtype.
half_product_p = _primitives.define(
    "half_product",
    abstract_eval=_abstract_eval,
    impl=_compute,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
)
