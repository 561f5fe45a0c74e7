"""Lets an optimizer inside one of our wrappers receive Optax's extra arguments."""

from typing import Any

import optax


def with_extra_args(optimizer: Any, wrapper: str) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, ready to go inside the wrapper of this name."""
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"{wrapper} needs an Optax optimizer, such as optax.adam(1e-3); got {optimizer!r}."
        )
    # MultiSteps takes extra arguments but its type does not say so, and Optax would drop them.
    if isinstance(getattr(optimizer.update, "__self__", None), optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)
