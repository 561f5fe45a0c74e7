"""Keeps scopes and source lines, so that profiles and errors point at the user's code."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jmp_rewrite._rewrite import marks


@contextlib.contextmanager
def located_at(eqn: JaxprEqn, scopes: Any = None) -> Iterator[None]:
    """Gives new equations the source line and context of `eqn`, and its scopes or others."""
    scopes = eqn.source_info.name_stack if scopes is None else scopes
    names = source_info_util.current_name_stack() + scopes
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
        marks.stripping(eqn),
    ):
        yield
