"""Marks on equations that an enclosing `autocast` must leave as they are.

A name scope is the mark that is always set. It does not survive `scan` hoisting an op out of a
differentiated loop, so while an `autocast` is tracing, XLA metadata carries the mark too. Emit
strips that again, and a program that is never rewritten never has it.
"""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

FULL_PRECISION = "inside full_precision()"
INNER_AUTOCAST = "decided by an inner autocast"
SCOPE = "jmp_rewrite.full_precision"

_KEY = "jmp_rewrite"
# Part of jit's cache key, so a body traced without marks is not reused where they matter.
_enclosing = jax.make_user_context(None)


def enclosing() -> Any:
    """The tag of the innermost `autocast` that is tracing, or `None`."""
    return _enclosing.value


@contextlib.contextmanager
def tracing(tag: Hashable = True) -> Iterator[None]:
    """Surrounds the tracing of a function that will be rewritten."""
    with _without_mark() if enclosing() else contextlib.nullcontext(), _enclosing(tag):
        yield


@contextlib.contextmanager
def marking(reason: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if reason == FULL_PRECISION:
            stack.enter_context(jax.named_scope(SCOPE))
        if enclosing():
            stack.enter_context(set_xla_metadata(**{_KEY: reason}))
        yield


def mark_of(eqn: JaxprEqn) -> str | None:
    if reason := (eqn.ctx.xla_metadata or {}).get(_KEY):
        return reason
    scopes = eqn.source_info.name_stack.stack
    return FULL_PRECISION if any(scope.name == SCOPE for scope in scopes) else None


def stripping(eqn: JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    """Inside `eqn.ctx`, removes its mark unless another rewrite is still to come."""
    marked = _KEY in (eqn.ctx.xla_metadata or ())
    return _without_mark() if marked and not enclosing() else contextlib.nullcontext()


def _without_mark() -> contextlib.AbstractContextManager[Any]:
    return set_xla_metadata(**{_KEY: None})
