"""Runs one program unless JAX differentiates the call, and another if it does.

A loop can keep its weights and caches in half only if no gradient is summed through them, and
that is not known while it is traced.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jmp_rewrite import _compat

_Program = Callable[..., list[Any]]


def run(plain: _Program, differentiable: _Program, inputs: Sequence[Any]) -> list[Any]:
    @jax.custom_jvp
    def autocast(*inputs: Any) -> list[Any]:
        return plain(*inputs)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        given = [None if isinstance(t, SymbolicZero) else t for t in tangents]
        outputs, found = _compat.jvp_of_nonzeros(differentiable, primals, given)
        return outputs, [
            SymbolicZero(jax.typeof(x).to_tangent_aval()) if tangent is None else tangent
            for x, tangent in zip(outputs, found, strict=True)
        ]

    autocast.defjvp(jvp, symbolic_zeros=True)
    return autocast(*inputs)
