"""Runs one program unless JAX differentiates the call, and another if it does.

A loop can keep its weights and caches in half only if no gradient is summed through them, and
that is not known while it is traced.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jmp_rewrite import _compat

_Program = Callable[..., list[Any]]


def run(plain: _Program, differentiable: _Program, inputs: Sequence[Any]) -> list[Any]:
    def autocast(*inputs: Any) -> list[Any]:
        return plain(*inputs)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return _compat.jvp_of_nonzeros(differentiable, primals, tangents)

    return _compat.with_jvp(autocast, jvp)(*inputs)
