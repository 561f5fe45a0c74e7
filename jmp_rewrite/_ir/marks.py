"""Marks on equations: those that an enclosing `autocast` must leave, and labels for inspection.

A name scope is the mark that is always set. It does not survive `scan` hoisting an op out of a
differentiated loop, so while an `autocast` is tracing, XLA metadata carries the mark too. The
interpreter strips that again, and a program that is never rewritten never has it.
"""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from jmp_rewrite._ir.graph import Node
from jmp_rewrite._ir.reasons import Reason

SCOPE = "jmp_rewrite.full_precision"

_MARK, _LABEL = "jmp_rewrite", "jmp_rewrite_label"
# Both are part of jit's cache key, so a body traced without marks is not reused where they matter.
_enclosing = jax.make_user_context(None)
labelling = jax.make_user_context(False)  # Each equation then says which node it came from.


def enclosing() -> Any:
    """The tag of the innermost `autocast` that is tracing, or `None`."""
    return _enclosing.value


def is_read_again() -> bool:
    """Whether a report or an enclosing `autocast` will take what is bound for the program's ops."""
    return bool(labelling.value or enclosing())


@contextlib.contextmanager
def tracing(tag: Hashable = True) -> Iterator[None]:
    """Surrounds the tracing of a function that will be rewritten."""
    stale = [_MARK] * bool(enclosing()) + [_LABEL] * labelling.value
    with set_xla_metadata(**dict.fromkeys(stale)), _enclosing(tag):
        yield


@contextlib.contextmanager
def marking(reason: Reason) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if reason is Reason.FULL_PRECISION:
            stack.enter_context(jax.named_scope(SCOPE))
        if enclosing():
            stack.enter_context(set_xla_metadata(**{_MARK: reason.name}))
        yield


def mark_of(eqn: JaxprEqn) -> Reason | None:
    if name := (eqn.ctx.xla_metadata or {}).get(_MARK):
        return Reason[name]
    scopes = eqn.source_info.name_stack.stack
    return Reason.FULL_PRECISION if any(scope.name == SCOPE for scope in scopes) else None


class _Label(str):
    """Metadata must be text, and JAX shares it between equations where it is equal."""

    node: Node
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


def labelled_with(eqn: JaxprEqn) -> Node | None:
    label = (eqn.ctx.xla_metadata or {}).get(_LABEL)
    return label.node if label else None


def metadata_for(node: Node, traced: dict[str, Any]) -> dict[str, Any]:
    """What to change in the metadata that a node was traced with, to bind it now."""
    changes: dict[str, Any] = {}
    if _MARK in traced and not enclosing():
        changes[_MARK] = None
    if labelling.value and _LABEL not in traced:  # An inner autocast's label stays.
        changes[_LABEL] = label = _Label(node.name)
        label.node = node
    return changes
