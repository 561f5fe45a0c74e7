"""Makes a JAX primitive and registers its rules."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Rule = Callable[..., Any]
_R = TypeVar("_R")


def define(
    name: str,
    *,
    abstract_eval: Rule,
    impl: Rule | None = None,
    jvp: Rule | None = None,
    transpose: Rule | None = None,
    batch: Rule | None = None,
    multiple_results: bool = False,
) -> Primitive:
    """Each rule has JAX's own signature, and `batch` also takes the mapped axis first.

    Args:
        impl: Plain JAX code that runs and lowers it. A kernel uses `lowering.define` instead.
        jvp: By default the primitive is linear, and is applied to the tangents.
        batch: By default it has one operand, and works on each element.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(abstract_eval)
    if impl:
        primitive.def_impl(impl)
        mlir.register_lowering(primitive, mlir.lower_fun(impl, multiple_results))
    if jvp:
        ad.primitive_jvps[primitive] = jvp
    else:
        ad.deflinear2(primitive, transpose)
    if jvp and transpose:
        ad.primitive_transposes[primitive] = transpose
    if batch:
        batching.fancy_primitive_batchers[primitive] = batch
    else:
        batching.defvectorized(primitive)
    return primitive


def function_of(
    fun: Callable[..., _R], operands: Sequence[Any], positions: Sequence[int]
) -> tuple[Callable[..., _R], list[Any]]:
    """`fun` as a function of these operands alone, for a derivative, and their values."""

    def partial(*values: Any) -> _R:
        new = dict(zip(positions, values, strict=True))
        return fun(*(new.get(i, x) for i, x in enumerate(operands)))

    return partial, [operands[i] for i in positions]


def without_derivative(message: str) -> Callable[[jax.Array], jax.Array]:
    """An identity that refuses to be differentiated. Through stored bits, a derivative is 0."""

    def refuse(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> NoReturn:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity
