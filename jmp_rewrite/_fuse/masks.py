"""Reads a value of the graph as an index or as one of two values, from the ops that made it."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jmp_rewrite._fuse import conditions
from jmp_rewrite._fuse.conditions import Axes, Index, Test, TwoValued
from jmp_rewrite._ir.axes import moved_axes
from jmp_rewrite._ir.graph import Node, Value, is_real
from jmp_rewrite._ir.ops import Family

_MAX_DEPTH = 40
_SMALL_CONSTANT = 4096  # Elements. A larger one of floats is a weight, and is not read for a call.
_SAME = ("convert_element_type", "stop_gradient", "pvary", "copy")
_SCALAR_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    **{"div": np.divide, "max": np.maximum, "min": np.minimum, "log": np.log},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert},
    **dict.fromkeys(_SAME, lambda x: x),
    "select_n": lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)],
}
# Each comparison as `sign * (lhs - rhs) + offset >= 0`.
_COMPARISONS = {"ge": (1, 0), "gt": (1, -1), "le": (-1, 0), "lt": (-1, -1)}

_Found = Index | TwoValued | None


class Known(NamedTuple):
    """What a caller tells a body of an operand."""

    bounds: TwoValued
    whole: bool  # Otherwise the operand is `off` in more places than its bounds say.


class Masks:
    def __init__(self, known: Mapping[Value, Any]) -> None:
        self._known = known  # A `Known`, or a concrete array.
        self._found: dict[Value, _Found] = {}

    def two_valued(self, value: Value, shape: Sequence[int]) -> TwoValued | None:
        """For a value that an op broadcasts to this shape."""
        found = self._of(value, 0)
        return _broadcast(found, value, shape) if isinstance(found, TwoValued) else None

    def scalar(self, value: Value) -> float | None:
        """The number in every element, if that is known."""
        found = self._of(value, 0)
        return found.on if isinstance(found, TwoValued) and not found.conditions else None

    def presumed_values(self, value: Value) -> list[set[float]]:
        """For each value that this is a function of, what it is where that one is 0 or 1."""
        found, later = [], list[tuple[Node, Value]]()
        while (node := value.node) and len(later) < _MAX_DEPTH:
            varying = [v for v in node.inputs if self.scalar(v) is None]
            if len(varying) != 1 or not (_is_computable(node) or moved_axes(node) is not None):
                break
            value = varying[0]
            later = [(node, value), *later] if _is_computable(node) else later
            found.append({functools.reduce(self._given, later, x) for x in (0.0, 1.0)})
        return found

    def for_a_body(self, value: Value, shape: Sequence[int]) -> Known | None:
        """The body has this shape of it, which in a loop may be one slice."""
        is_weight = value.is_inexact and not value.node and value.size > _SMALL_CONSTANT
        if is_weight and not isinstance(self._known.get(value), Known):
            return None
        if not isinstance(found := self._of(value, 0), TwoValued):
            return None
        bounds = tuple(c for c in found.conditions if isinstance(c, Index))
        if found.conditions and (value.shape != shape or (value.dtype == bool and not bounds)):
            return None
        return Known(found._replace(conditions=bounds), bounds == found.conditions)

    def _given(self, number: float, step: tuple[Node, Value]) -> float:
        node, operand = step
        return _apply(node, *(number if v is operand else self.scalar(v) for v in node.inputs))

    def _of(self, value: Value, depth: int) -> _Found:
        if value not in self._found:
            found = self._find(value, depth) if depth < _MAX_DEPTH else None
            if found is None and value.dtype == bool:
                found = TwoValued((Test.of(value, 1),), 1, 0)
            self._found[value] = (
                found.within(value.shape) if isinstance(found, TwoValued) else found
            )
        return self._found[value]

    def _find(self, value: Value, depth: int) -> _Found:
        if value.scalar is not None:
            return TwoValued.constant(value.scalar)
        if value.dtype is None or not all(isinstance(size, int) for size in value.shape):
            return None  # A ref, which can change, or a symbolic size.
        given = self._known.get(value, value.constant)
        if isinstance(given, Known):
            rest = () if given.whole else (Test.of(value, given.bounds.on),)
            return given.bounds._replace(conditions=given.bounds.conditions + rest)
        if (node := value.node) is None:
            return _of_array(value, np.asarray(given)) if _is_concrete(given) else None
        if node.name == "iota":
            axes = enumerate(value.shape)
            slopes = (int(a == node.params["dimension"] and size > 1) for a, size in axes)
            return _if_exact(Index(tuple(slopes), 0), value)
        if (axes_now := moved_axes(node)) is not None:
            return _moved(self._of(node.inputs[0], depth + 1), node, axes_now)
        if _is_computable(node):
            return self._of_elementwise(node, depth + 1)
        if node.name in ("dynamic_slice", "reshape", "slice", "rev"):
            found = self._of(node.inputs[0], depth + 1)
            return found if isinstance(found, TwoValued) and not found.conditions else None
        return None

    def _of_elementwise(self, node: Node, depth: int) -> _Found:
        (result,), operands = node.outputs, list[Any]()
        for v in node.inputs:
            if (found := self._of(v, depth)) is None and node.op.family is not Family.COMPARE:
                return None
            operands.append(found and _broadcast(found, v, result.shape))
        if all(isinstance(found, TwoValued) for found in operands):
            return conditions.combine(functools.partial(_apply, node), operands)
        indices = [_as_index(found, len(result.shape)) for found in operands]
        if None in operands:
            return _of_lengths(node, indices)
        return None if None in indices else _of_indices(node, indices)


def _is_computable(node: Node) -> bool:
    """NumPy gives its result for scalars. It would not round a division of integers as XLA does."""
    return (
        node.name in _SCALAR_OPS
        and (node.name != "div" or node.outputs[0].is_inexact)
        and all(getattr(v.dtype, "kind", "c") != "c" for v in (*node.inputs, *node.outputs))
    )


def _apply(node: Node, *numbers: float | None) -> float:
    """NaN where a conversion is out of range, since XLA and NumPy then differ."""
    try:
        with np.errstate(all="ignore"):
            typed = (v.dtype.type(x) for v, x in zip(node.inputs, numbers, strict=True))
            result = _SCALAR_OPS[node.name](*typed)
            return float(node.outputs[0].dtype.type(result.item()))
    except (OverflowError, ValueError):
        return math.nan


def _is_concrete(x: Any) -> bool:
    is_array = x is not None and not isinstance(x, jax.core.Tracer)
    is_here = is_array and getattr(x, "is_fully_addressable", True)
    return is_here and np.size(x) > 0 and is_real(x.dtype)


def _broadcast(found: Any, value: Value, shape: Sequence[int]) -> Any:
    """Elementwise ops broadcast scalars and axes of size one, with no op of their own."""
    return found.moved([a if size != 1 else None for a, size in enumerate(value.shape)], len(shape))


def _moved(found: _Found, node: Node, axes: Axes) -> _Found:
    old, new = node.inputs[0].shape, node.outputs[0].shape
    if found is None or node.name != "slice":
        return found and found.moved(axes, len(new))
    tests = [c for c in getattr(found, "conditions", ()) if isinstance(c, Test)]
    if any(old[a] != new[a] for test in tests for a in test.axes if a is not None):
        return None
    return found.moved(axes, len(new), node.params["start_indices"])


def _as_index(found: _Found, rank: int) -> Index | None:
    if isinstance(found, TwoValued):
        is_whole = not found.conditions and float(found.on).is_integer()
        return Index((0,) * rank, int(found.on)) if is_whole else None
    return found


def _if_exact(index: Index, value: Value) -> Index | None:
    """`None` if the value's dtype would wrap or round it."""
    low, high = index.extent(value.shape)
    if value.dtype.kind in "iu":
        return (
            index if np.iinfo(value.dtype).min <= low <= high <= np.iinfo(value.dtype).max else None
        )
    fits = value.dtype.kind == "f" and max(-low, high) <= 2 ** (np.finfo(value.dtype).nmant + 1)
    return index if fits else None


def _of_indices(node: Node, operands: Sequence[Any]) -> _Found:
    lhs, rhs, (result,) = operands[0], operands[-1], node.outputs
    if node.name in _COMPARISONS:
        sign, offset = _COMPARISONS[node.name]
        difference = lhs.plus(rhs, -1).times(sign)
        return TwoValued((difference._replace(offset=difference.offset + offset),), 1, 0)
    if node.name in ("add", "sub"):
        return _if_exact(lhs.plus(rhs, 1 if node.name == "add" else -1), result)
    if node.name == "neg" or node.name in _SAME:
        return _if_exact(lhs.times(-1 if node.name == "neg" else 1), result)
    return None


def _of_lengths(node: Node, operands: Sequence[Index | None]) -> TwoValued | None:
    """For a comparison of an index with an array of integers, as in `arange(n) < lengths`."""
    if node.name not in _COMPARISONS or operands.count(None) != 1:
        return None
    side = operands.index(None)
    array, index = node.inputs[side], operands[1 - side]
    if array.dtype.kind != "i" or index is None or not any(index.slopes):
        return None
    sign, offset = _COMPARISONS[node.name]
    is_greater = sign == (-1 if side else 1)  # The array, where the comparison holds.
    index = index._replace(offset=index.offset - (is_greater == (offset == 0)))
    test = Test.of(array, index)
    return TwoValued((test if is_greater else test.negated(),), 1, 0)


def _of_array(value: Value, x: np.ndarray) -> _Found:
    """Recognizes positions, and two values of which one lies within a band or before padding."""
    if not (others := x[x != x.flat[0]]).size:
        return TwoValued.constant(float(x.flat[0]))
    long = [a for a, size in enumerate(x.shape) if size != 1]
    if len(long) == 1 and x.dtype.kind == "i" and (np.diff(x.ravel().astype(np.int64)) == 1).all():
        return Index(tuple(int(a in long) for a in range(x.ndim)), int(x.flat[0]))
    if (others != others[0]).any():
        return None
    high, low = sorted([float(x.flat[0]), float(others[0])], reverse=True)
    bounds, whole = _bounds_of(x == high)
    if not whole and (inverse := _bounds_of(x == low))[1]:
        return TwoValued(inverse[0], low, high)
    return TwoValued(bounds if whole else (*bounds, Test.of(value, high)), high, low)


def _bounds_of(mask: np.ndarray) -> tuple[tuple[Index, ...], bool]:
    """The tightest diagonals around it in the last two axes, and whether it fills them."""
    rows, keys = (1, *mask.shape)[-2:]
    somewhere = mask.reshape(-1, rows, keys).any(0)
    used = np.flatnonzero(somewhere.any(1))
    first, last = somewhere[used].argmax(1), keys - 1 - somewhere[used, ::-1].argmax(1)
    low, high = int((first - used).min()), int((last - used).max())
    band = np.tri(rows, keys, high, bool) & ~np.tri(rows, keys, low - 1, bool)
    slopes = (*[0] * mask.ndim, int(rows > 1), -int(keys > 1))[-mask.ndim :]
    behind = Index(slopes, 0)
    bounds = behind._replace(offset=high), behind.times(-1)._replace(offset=-low)
    return bounds, bool((mask == band).all())
