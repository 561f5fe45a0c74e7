"""What a mask is made of: bounds on its indices, which a kernel can skip by, and other arrays.

Indices are followed as formulas, so a long sequence costs no more than a short one.
"""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jmp_rewrite._ir.axes import moved_axes
from jmp_rewrite._ir.graph import Node, Value

_MAX_DEPTH = 40
_SCALAR_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{"div": np.divide, "max": max, "min": min, "log": np.log},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert},
    **dict.fromkeys(["convert_element_type", "stop_gradient", "pvary", "copy"], lambda x: x),
    "select_n": lambda which, *cases: cases[int(which)],
}


class Index(NamedTuple):
    """`offset + sum(slope * position)`, with a slope for each axis. As a term, that it is >= 0."""

    slopes: tuple[int, ...]
    offset: int

    def plus(self, other: "Index", factor: int = 1) -> "Index":
        slopes = (a + factor * b for a, b in zip(self.slopes, other.slopes, strict=True))
        return Index(tuple(slopes), self.offset + factor * other.offset)

    def negated(self) -> "Index":
        return Index(tuple(-slope for slope in self.slopes), -self.offset - 1)


class Equals(NamedTuple):
    """The term that an array equals a number."""

    array: Value
    number: float
    axes: tuple[int | None, ...]  # Where each of the array's axes is in the mask.

    def negated(self) -> "Equals | None":
        return self._replace(number=1 - self.number) if self.array.dtype == bool else None


class Choice(NamedTuple):
    """`on` where all the terms hold, and `off` elsewhere."""

    terms: tuple[Index | Equals, ...]
    on: float
    off: float

    def forms(self) -> list["Choice"]:
        negated = self.terms[0].negated() if len(self.terms) == 1 else None
        return [self, Choice((negated,), self.off, self.on)] if negated else [self]


class Known(NamedTuple):
    """What a caller tells a body of an operand."""

    bounds: Choice
    whole: bool  # Otherwise the operand is `off` in more places than its bounds say.


def itself(value: Value, number: float) -> Equals:
    return Equals(value, number, tuple(a if n != 1 else None for a, n in enumerate(value.shape)))


class Masks:
    def __init__(self, known: Mapping[Value, Any]) -> None:
        self._known = known  # A `Known`, or a concrete array.
        self._found: dict[Value, Index | Choice | None] = {}

    def choice(self, value: Value) -> Choice | None:
        found = self._of(value, 0)
        return found if isinstance(found, Choice) else None

    def for_a_body(self, value: Value) -> Known | None:
        is_weight = value.is_inexact and not isinstance(self._known.get(value), Known)
        if (
            len(value.shape) < 2
            or (is_weight and not value.node)
            or not (found := self.choice(value))
        ):
            return None
        bounds = tuple(term for term in found.terms if isinstance(term, Index))
        return Known(found._replace(terms=bounds), bounds == found.terms)

    def _of(self, value: Value, depth: int) -> Index | Choice | None:
        if value not in self._found:
            found = self._find(value, depth) if depth < _MAX_DEPTH else None
            if found is None and value.dtype == bool:
                found = Choice((itself(value, 1),), 1, 0)
            self._found[value] = found
        return self._found[value]

    def _find(self, value: Value, depth: int) -> Index | Choice | None:
        if value.scalar is not None:
            return Choice((), value.scalar, value.scalar)
        if not all(isinstance(size, int) for size in value.shape):
            return None
        given = self._known.get(value, value.constant)
        if isinstance(given, Known):
            rest = () if given.whole else (itself(value, given.bounds.on),)
            return given.bounds._replace(terms=given.bounds.terms + rest)
        if (node := value.node) is None:
            return _of_array(np.asarray(given)) if _is_concrete(given) else None
        if node.name == "iota":
            return Index(
                tuple(int(a == node.params["dimension"]) for a in range(len(value.shape))), 0
            )
        if (axes := moved_axes(node)) is not None:
            found = self._of(node.inputs[0], depth + 1)
            starts = node.params.get("start_indices")
            return found and _moved(found, axes, len(value.shape), starts)
        if node.name not in _SCALAR_OPS:
            return None
        operands: list[Any] = []
        for v in node.inputs:
            if (found := self._of(v, depth + 1)) is None:
                return None
            axes = [a if size == value.shape[a] else None for a, size in enumerate(v.shape)]
            operands.append(_moved(found, axes, len(value.shape)))
        if any(isinstance(found, Index) for found in operands):
            return _of_indices(node, operands)
        return _of_choices(node, operands)


def _is_concrete(x: Any) -> bool:
    is_array = x is not None and not isinstance(x, jax.core.Tracer)
    return is_array and np.size(x) > 0 and getattr(x.dtype, "kind", "") in tuple("biuf")


def _moved(found: Any, axes: Sequence[int | None], rank: int, starts: Any = None) -> Any:
    if isinstance(found, Choice):
        if starts and any(isinstance(term, Equals) for term in found.terms):
            return None
        return found._replace(terms=tuple(_moved(t, axes, rank, starts) for t in found.terms))
    if isinstance(found, Equals):
        return found._replace(axes=tuple(None if a is None else axes[a] for a in found.axes))
    slopes = dict(zip(axes, found.slopes, strict=True))
    shift = sum(map(operator.mul, found.slopes, starts or ()))
    return Index(tuple(slopes.get(a, 0) for a in range(rank)), found.offset + shift)


def _of_indices(node: Node, operands: Sequence[Any]) -> Index | Choice | None:
    zero = Index((0,) * len(node.outputs[0].shape), 0)
    indices = []
    for found, v in zip(operands, node.inputs, strict=True):
        if isinstance(found, Choice):
            if found.terms or not float(found.on).is_integer():
                return None
            found = zero._replace(offset=int(found.on))
        # Narrow and unsigned types wrap or round.
        if v.dtype.kind not in "if" or v.dtype.itemsize < 4:
            return None
        indices.append(found)
    lhs, rhs = indices[0], indices[-1]
    match node.name:
        case "convert_element_type" if node.outputs[0].dtype != bool:
            return lhs
        case "pvary" | "copy" | "stop_gradient":
            return lhs
        case "add" | "sub":
            return lhs.plus(rhs, 1 if node.name == "add" else -1)
        case "neg":
            return zero.plus(lhs, -1)
        case "ge" | "lt":
            term = lhs.plus(rhs, -1)
            return Choice((term if node.name == "ge" else term.negated(),), 1, 0)
        case "le" | "gt":
            term = rhs.plus(lhs, -1)
            return Choice((term if node.name == "le" else term.negated(),), 1, 0)
    return None


def _of_choices(node: Node, operands: Sequence[Choice]) -> Choice | None:
    """Tries the op on each case, and finds the forms for which only "all hold" is different."""

    def apply(numbers: Sequence[float]) -> float:
        typed = (v.dtype.type(x) for v, x in zip(node.inputs, numbers, strict=True))
        with np.errstate(all="ignore"):
            return float(node.outputs[0].dtype.type(_SCALAR_OPS[node.name](*typed)))

    for forms in itertools.product(*(found.forms() for found in operands)):
        cases = itertools.product(*((f.on, f.off) if f.terms else (f.on,) for f in forms))
        on, *others = map(apply, cases)
        if len(set(others)) <= 1 and not any(map(math.isnan, (on, *others))):
            terms = tuple(dict.fromkeys(term for form in forms for term in form.terms))
            return (
                Choice(terms, on, others[0]) if others and others[0] != on else Choice((), on, on)
            )
    return None


def _of_array(x: np.ndarray) -> Index | Choice | None:
    """Recognizes positions, and a band in the last two axes."""
    long = [a for a, size in enumerate(x.shape) if size != 1]
    if len(long) == 1 and x.dtype.kind == "i" and (np.diff(x.ravel()) == 1).all():
        return Index(tuple(int(a in long) for a in range(x.ndim)), int(x.flat[0]))
    if x.ndim < 2:
        return None
    on, leading = x.flat[0], (0,) * (x.ndim - 2)
    first = x[leading]
    low, high = 1 - int((first[:, 0] == on).sum()), int((first[0] == on).sum()) - 1
    rows, columns = first.shape
    band = np.tri(rows, columns, high, bool) & ~np.tri(rows, columns, low - 1, bool)
    off = first[~band][0] if not band.all() else on
    if not (x == np.where(band, on, off)).all():
        return None
    terms = Index((*leading, 1, -1), high), Index((*leading, -1, 1), -low)
    return Choice(terms, float(on), float(off))
