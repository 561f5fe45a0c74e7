"""Gives a warning once, at the user's line."""

import inspect
import re
import warnings

_LIBRARIES = ("jmp_rewrite._", "jax.", "flax.", "optax.", "equinox.")


def warn_once(message: str, warned: set[str]) -> None:
    """A message that differs only in a size from one in `warned` is not given again."""
    if (key := re.sub(r"[\d.]+ GiB", "", message)) in warned:
        return
    warned.add(key)
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
