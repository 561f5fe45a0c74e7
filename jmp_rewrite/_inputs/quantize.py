"""`quantize_inputs`: stores in 8 or 4 bits the weights that only half products read."""

import contextlib
import fnmatch
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.tree_util import GetAttrKey, KeyPath
from jax.typing import DTypeLike

from jmp_rewrite import _boundary, _quantized, _switches
from jmp_rewrite._autocast import Autocast
from jmp_rewrite._inputs import weights
from jmp_rewrite._inputs.tracing import TracedCall
from jmp_rewrite._inputs.weights import Reading, Refusal
from jmp_rewrite._ir.expansions import SMALLEST
from jmp_rewrite._policy import Policy, checked_globs
from jmp_rewrite._quantized.codes import CODE_DTYPES, Layout
from jmp_rewrite._warn_once import warn_once


def quantize_inputs(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    bits: int = 8,
    keep: str | Iterable[str] = (),
    dtype: DTypeLike | None = None,
    policy: Policy | None = None,
) -> Callable[..., tuple[Any, ...]]:
    """Quantizes the weights of `fun` that only half products and embedding lookups read.

    Each such array of 4,096 elements or more becomes a `Quantized`, which `autocast(fun)` takes in
    its place. Norm scales, biases and routers are returned as they are.

        >>> import jax.numpy as jnp, jmp_rewrite as amp
        >>> mlp = lambda p, x: jnp.tanh(x @ p["up"] + p["bias"]) @ p["head"]
        >>> p = dict(up=jnp.ones((64, 128)), bias=jnp.ones(128), head=jnp.ones((128, 64)))
        >>> p, x = amp.quantize_inputs(mlp, bits=4)(p, jnp.ones((8, 64)))
        >>> p["up"], p["head"]
        (Quantized(4 bits, shape=(64, 128)), Quantized(8 bits, shape=(128, 64)))

    Arrays are read a block at a time, so they may be memory-mapped. Progress goes to stderr.

    Args:
        fun: A function, with or without `autocast`. It is traced, and not run.
        argnums: The positions of the arguments that hold the weights.
        bits: 8 or 4. With 4, tables and output layers keep 8.
        keep: Globs for the arrays to leave alone, over paths such as `"layers/mlp/down"`.
        dtype: As for `autocast`. The result suits every dtype.
        policy: As for `autocast`. The weights of products that it keeps in float32 are left alone.

    Returns:
        A function from the arguments, or their `jax.ShapeDtypeStruct`s, to a tuple of the same, in
        the order given: keyword arguments come last. Ties and shardings are kept.
    """
    _boundary.check_callable(fun)
    given, globs = Autocast.checked(dtype, policy), checked_globs("keep", keep)
    if bits not in CODE_DTYPES:
        raise ValueError(f"bits must be 8 or 4, got {bits!r}. For 16, use cast_inputs.")

    def quantize(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        positions = _positions(argnums, len(args))
        call = TracedCall.of(fun, given, args, kwargs)
        paths = paths_of([call.arguments[i] for i in positions])
        kept = _matching(globs, paths)
        found = {key: x for key, x in layouts(call, int(bits)).items() if key in paths}
        chosen = {k: x for k, x in found.items() if isinstance(x, Layout) and k not in kept}
        arrays = {name: x for name, x in call.arrays.items() if id(x) in chosen}
        if not arrays and not kept and not _boundary.quantized_in(args):
            reasons = (
                f" {paths[k][0]}: {x.reason}." for k, x in found.items() if isinstance(x, Refusal)
            )
            warn_once(
                f"quantize_inputs found nothing to quantize in argnums={argnums!r}, which must "
                f"hold weights of {SMALLEST:,} elements or more.{next(reasons, '')}",
                given.warned,
            )
        total = sum(x.size for x in arrays.values() if _has_values(x))
        with _progress(total) as advance:
            new = {
                id(x): _quantized.quantize(x, chosen[id(x)], n, advance) for n, x in arrays.items()
            }
        replaced = call.with_leaves(new)
        return tuple(replaced[i] if i in positions else x for i, x in enumerate(call.arguments))

    return quantize


def layouts(call: TracedCall, bits: int) -> dict[int, Layout | Refusal]:
    """By the identity of each large float array, its layout, or why it must be left alone."""
    policy = _switches.current_policy(call.autocast.dtype, call.autocast.policy)
    found: dict[int, list[Reading | Refusal]] = defaultdict(list)
    for x, readings in zip(call.traced.inputs, weights.readings(call.graph, policy), strict=True):
        found[id(x)] += readings
    large = (x for x in call.arrays.values() if x.size >= SMALLEST and found[id(x)])
    return {id(x): _layout(x.shape, bits, found[id(x)]) for x in large}


def _layout(
    shape: Sequence[int], bits: int, found: Sequence[Reading | Refusal]
) -> Layout | Refusal:
    if refusal := next((x for x in found if isinstance(x, Refusal)), None):
        return refusal
    readings = [x for x in found if isinstance(x, Reading)]
    bits = 8 if any(reading.is_at_an_end for reading in readings) else bits
    # Any axis gives the right values. One that holds no output channel gives the least error.
    summed, kept, _ = max(readings, key=lambda reading: bool(reading.summed - reading.kept))
    axes = sorted(summed - kept or summed or [len(shape) - 1])
    return Layout.of(shape, bits, axes, mixed=not summed - kept)


def paths_of(arguments: Sequence[Any]) -> dict[int, list[str]]:
    """By the identity of each array, where it is in its argument."""
    found = defaultdict(list)
    for argument in arguments:
        for path, x in jax.tree.leaves_with_path(argument, _quantized.is_quantized):
            found[id(x)].append(_spelled(path))
    return dict(found)


def _spelled(path: KeyPath) -> str:
    """Flax boxes an array, and users do not think of the box as a part of its name."""
    is_boxed = bool(path) and path[-1] in (GetAttrKey("value"), GetAttrKey("raw_value"))
    return jax.tree_util.keystr(path[: len(path) - is_boxed], simple=True, separator="/")


def _matching(globs: Sequence[str], paths: dict[int, list[str]]) -> set[int]:
    found: set[int] = set()
    spellings = [(key, root + path) for key in paths for path in paths[key] for root in ("", "/")]
    for glob in globs:
        if not (matched := {key for key, path in spellings if fnmatch.fnmatchcase(path, glob)}):
            examples = [names[0] for names in paths.values()][-3:]
            raise ValueError(
                f"keep entry {glob!r} matches no array. Paths look like {examples}, and a glob "
                "must match the whole of one, as '*/down' does."
            )
        found |= matched
    return found


def _positions(argnums: int | Sequence[int], count: int) -> list[int]:
    given = list(map(operator.index, argnums if isinstance(argnums, Iterable) else [argnums]))
    if not given or not all(-count <= i < count for i in given):
        raise ValueError(
            f"argnums={argnums!r} must name some of the {count} positional arguments of the call. "
            "Pass the weights by position."
        )
    return [i % count for i in given]


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], object]]:
    """A function that advances a bar. Shapes and tracers show none, and so need no tqdm."""
    if not total:
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    # With `leave=None`, a bar inside a caller's own is cleared when done.
    with tqdm(desc="quantizing", total=total, unit=" weights", unit_scale=True, leave=None) as bar:
        yield bar.update


def _has_values(x: Any) -> bool:
    return not isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer)
