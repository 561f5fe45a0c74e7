"""Guards for frameworks whose hidden state would otherwise swallow a tracer.

Linen, Haiku and Keras do not check for this themselves. Reading their state is fine.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state


@contextlib.contextmanager
def refuse_updates(fun: Callable[..., Any], arguments: Any) -> Iterator[None]:
    with contextlib.ExitStack() as guards:
        if linen := sys.modules.get("flax.linen.module"):
            candidates = [*_bound_to(fun), *jax.tree.leaves(arguments)]
            guards.enter_context(_linen_guard(linen, candidates))
        if hk := sys.modules.get("haiku"):
            guards.enter_context(_haiku_guard(hk))
        keras = sys.modules.get("keras")
        if keras and hasattr(keras, "StatelessScope") and keras.config.backend() == "jax":
            guards.enter_context(_keras_guard(keras))
        yield


def _bound_to(fun: Callable[..., Any]) -> Iterator[Any]:
    """A method's object, and the values of the names that a function takes from outside."""
    yield getattr(fun, "__self__", None)
    if inspect.isfunction(fun):
        yield from map(fun.__globals__.get, fun.__code__.co_names)
        for cell in fun.__closure__ or ():
            with contextlib.suppress(ValueError):  # The name has no value yet.
                yield cell.cell_contents


@contextlib.contextmanager
def _linen_guard(linen: ModuleType, candidates: Sequence[Any]) -> Iterator[None]:
    snapshots: dict[Any, tuple[list[Any], list[Any]]] = {}
    made_inside, own_trace = set(), get_opaque_trace_state()

    def watch(root: Any) -> None:
        if root not in snapshots:
            snapshots[root] = jax.tree.leaves(root._variables), list(_dicts_in(root._variables))

    def watch_closed_over(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        """Finds the modules that are reached through other functions and objects."""
        if (scope := context.module.scope) is not None and scope.root not in made_inside:
            if scope.root.trace_level in (own_trace, get_opaque_trace_state()):
                made_inside.add(scope.root)
            else:
                watch(scope.root)
        return method(*args, **kwargs)

    for module in (*candidates, *linen._context.module_stack):
        if isinstance(module, linen.Module) and module.scope is not None:
            watch(module.scope.root)
    updated = False
    try:
        with linen.intercept_methods(watch_closed_over):
            yield
    finally:
        for root, (before, contents) in snapshots.items():
            # A scope that `apply` has closed has returned its variables.
            if not root.invalid and _gained_tracer(root._variables, before):
                updated = True
                for mapping, items in contents:  # A bound module outlives the error.
                    mapping.clear()
                    mapping.update(items)
    if updated:
        raise RuntimeError(
            "A Flax Linen variable was created or updated while being traced, so its value would "
            "be lost. Wrap the pure form instead: autocast(model.apply). To keep a layer in "
            "float32, use full_precision() inside it."
        )


def _dicts_in(tree: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each of these nested dicts, with a shallow copy of it."""
    if isinstance(tree, dict):
        yield tree, dict(tree)
        for child in tree.values():
            yield from _dicts_in(child)


@contextlib.contextmanager
def _haiku_guard(hk: ModuleType) -> Iterator[None]:
    def state() -> Any:
        with contextlib.suppress(ValueError):  # Outside hk.transform there is none.
            return hk.get_params(), hk.get_current_state(), hk.maybe_get_rng_sequence_state()

    before = jax.tree.leaves(state())
    yield
    if _gained_tracer(state(), before):
        raise RuntimeError(
            "A Haiku parameter, state or key was created or updated while being traced, so its "
            "value would be lost. Wrap the pure form instead: autocast(hk.transform(f).apply)."
        )


@contextlib.contextmanager
def _keras_guard(keras: ModuleType) -> Iterator[None]:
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
    tracers = (x for x in jax.tree.leaves(state) if isinstance(x, jax.core.Tracer))
    return any(id(x) not in known for x in tracers)
