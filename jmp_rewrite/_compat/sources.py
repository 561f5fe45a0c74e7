"""Where an equation comes from: its scopes, its traceback and its function's file."""

import os
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import source_info_util, traceback_util
from jax.extend.core import DebugInfo

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep

# Marks the outermost frame of the library, and drops those inside it from an error's traceback.
hiding_frames = traceback_util.api_boundary
traceback_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)))


def scope_names(name_stack: Any) -> list[str]:
    """The `jax.named_scope`s, without the `jvp(...)` that transformations add."""
    return [entry.name for entry in name_stack.stack if isinstance(entry, source_info_util.Scope)]


def is_transposed(name_stack: Any) -> bool:
    """Whether reverse-mode differentiation made the equation."""
    return any(
        isinstance(entry, source_info_util.Transform) and entry.name == "transpose"
        for entry in name_stack.stack
    )


def derivatives(name_stack: Any) -> list[str]:
    """Each "jvp" and "transpose" that made the equation, outermost first."""
    transforms = (e.name for e in name_stack.stack if isinstance(e, source_info_util.Transform))
    return [name for name in transforms if name in ("jvp", "transpose")]


def user_frames(traceback: Any) -> Iterator[tuple[str, int]]:
    """The file and line of each frame outside JAX and the standard library, innermost first."""
    return ((f.file_name, f.start_line) for f in source_info_util.user_frames(traceback))


def is_defined_by_jax(function: DebugInfo) -> bool:
    return (function.func_filename or "").startswith(_JAX_FOLDER)
