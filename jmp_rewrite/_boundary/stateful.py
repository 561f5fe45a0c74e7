"""Guards for frameworks whose hidden state would otherwise swallow a tracer.

Linen, Haiku and Keras do not check for this themselves. Reading their state is fine.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax


@contextlib.contextmanager
def refuse_updates(fun: Callable[..., Any], leaves: Sequence[Any]) -> Iterator[None]:
    with _linen_guard([getattr(fun, "__self__", None), *leaves]), _haiku_guard(), _keras_guard():
        yield


@contextlib.contextmanager
def _linen_guard(candidates: Sequence[Any]) -> Iterator[None]:
    linen = sys.modules.get("flax.linen.module")
    if linen is None:
        yield
        return
    # A closure does not show its modules, but they belong to one whose method is running.
    modules = [
        x for x in (*candidates, *linen._context.module_stack) if isinstance(x, linen.Module)
    ]
    roots = {id(m.scope.root): m.scope.root for m in modules if m.scope is not None}.values()
    variables = [root._variables for root in roots]
    before, contents = jax.tree.leaves(variables), _dict_contents(variables)
    try:
        yield
    finally:
        if updated := _gained_tracer(variables, before):
            for mapping, items in contents:  # A bound module outlives the error.
                mapping.clear()
                mapping.update(items)
    if updated:
        raise RuntimeError(
            "A Flax Linen variable was created or updated while being traced, so its value would "
            "be lost. Wrap the pure form instead: autocast(model.apply). To keep a layer in "
            "float32, use full_precision() inside it."
        )


def _dict_contents(trees: Sequence[Any]) -> list[tuple[dict[Any, Any], dict[Any, Any]]]:
    """Every dict in these nested dicts, with a shallow copy of it."""
    found, pending = [], list(trees)
    while pending:
        if isinstance(mapping := pending.pop(), dict):
            found.append((mapping, dict(mapping)))
            pending += mapping.values()
    return found


@contextlib.contextmanager
def _haiku_guard() -> Iterator[None]:
    before = jax.tree.leaves(_haiku_state())
    yield
    if _gained_tracer(_haiku_state(), before):
        raise RuntimeError(
            "A Haiku parameter, state or key was created or updated while being traced, so its "
            "value would be lost. Wrap the pure form instead: autocast(hk.transform(f).apply)."
        )


def _haiku_state() -> Any:
    hk = sys.modules.get("haiku")
    if hk is None:
        return None
    try:
        return hk.get_params(), hk.get_current_state(), hk.maybe_get_rng_sequence_state()
    except ValueError:  # Outside hk.transform.
        return None


@contextlib.contextmanager
def _keras_guard() -> Iterator[None]:
    keras = sys.modules.get("keras")
    if keras is None or not hasattr(keras, "StatelessScope") or keras.config.backend() != "jax":
        yield
        return
    # A scope takes every write in place of the variable, even in layers that are closed over.
    scope = keras.StatelessScope(collect_losses=True).__enter__()
    if (outer := scope.original_scope) is not None:
        scope.state_mapping.update(outer.state_mapping)
        scope.collect_losses = outer.collect_losses
        scope.losses.extend(outer.losses)
    state, losses = dict(scope.state_mapping), {id(loss) for loss in scope.losses}
    try:
        yield
    finally:
        # Leaving initializes the weights of layers built inside, which must not be tracers.
        with jax.ensure_compile_time_eval():
            scope.__exit__(None, None, None)
    updated = any(state.get(key) is not value for key, value in scope.state_mapping.items())
    if updated or any(id(loss) not in losses for loss in scope.losses):
        raise RuntimeError(
            "A Keras layer updated a variable or added a loss while being traced, so that would "
            "be lost. Wrap the pure form instead: autocast(model.stateless_call)."
        )


def _gained_tracer(state: Any, before: Sequence[Any]) -> bool:
    known = {id(leaf) for leaf in before}
    return any(
        isinstance(leaf, jax.core.Tracer) and id(leaf) not in known
        for leaf in jax.tree.leaves(state)
    )
