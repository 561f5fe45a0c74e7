"""Guards for frameworks whose hidden state would otherwise swallow a tracer.

Flax checks for this itself. Haiku and Keras do not.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any


@contextlib.contextmanager
def refuse_updates(fun: Callable[..., Any], leaves: Sequence[Any]) -> Iterator[None]:
    with _haiku_guard(), _keras_guard([getattr(fun, "__self__", None), *leaves]):
        yield


@contextlib.contextmanager
def _haiku_guard() -> Iterator[None]:
    hk = sys.modules.get("haiku")
    if hk is None or not _inside_haiku_transform(hk):
        yield
        return
    try:
        with hk.config.context(check_jax_usage=True):
            yield
    except hk.JaxUsageError as error:
        raise RuntimeError(
            "A function that uses Haiku parameters, state or keys was wrapped inside "
            "hk.transform, where its updates would be lost. Wrap the transformed function "
            "instead: autocast(hk.transform(f).apply)."
        ) from error


def _inside_haiku_transform(hk: Any) -> bool:
    try:
        hk.running_init()
    except ValueError:
        return False
    return True


@contextlib.contextmanager
def _keras_guard(candidates: Sequence[Any]) -> Iterator[None]:
    keras = sys.modules.get("keras")
    layers = [x for x in candidates if isinstance(x, keras.Layer)] if keras else []
    if unbuilt := [layer.name for layer in layers if not layer.built]:
        raise RuntimeError(
            f"The Keras layer {unbuilt[0]!r} would create its weights while being traced. "
            "Build it first, by calling it once or with layer.build(input_shape)."
        )
    before = [(variable, variable.value) for layer in layers for variable in layer.variables]
    try:
        yield
    finally:
        updated = [(variable, value) for variable, value in before if variable.value is not value]
        for variable, value in updated:
            variable.assign(value)
    if updated:
        raise RuntimeError(
            f"The Keras variable {updated[0][0].path!r} was updated while being traced, so the "
            "update would be lost. Wrap the pure form instead: autocast(model.stateless_call)."
        )
