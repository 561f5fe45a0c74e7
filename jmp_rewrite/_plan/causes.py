"""A need is a set of causes. These tables say what each demands, and how far back it reaches.

To add a rule, add a row here, and raise its cause in `needs.py`.
"""

import enum
import functools
from collections.abc import Set
from typing import NamedTuple

from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._plan.forms import Form


class Demand(enum.IntEnum):
    """What a cause asks of the product that it reaches. Each includes those before it."""

    NOTHING = enum.auto()
    # A matmul returns float32, which costs it nothing, but what a convolution has rounded anyway
    # may be stored in half again.
    ACCUMULATOR = enum.auto()
    RESULT = enum.auto()  # The result is float32, and nothing is rounded on the way from there.
    OPERANDS = enum.auto()  # The product runs in float32.


class Cause(enum.IntEnum):
    """Of several that demand the same, a report names the first."""

    INDEX = enum.auto()
    ANGLE = enum.auto()
    DIFFERENCE = enum.auto()
    EDGE = enum.auto()
    DOMAIN = enum.auto()
    RECURRENCE = enum.auto()
    FACTORED = enum.auto()
    FEEDS_EXACT = enum.auto()
    COMPARED = enum.auto()
    READ_EXACTLY = enum.auto()
    RETURNED = enum.auto()
    CARRIED = enum.auto()
    DIVISOR = enum.auto()
    SCALED_DOWN = enum.auto()
    SCORES = enum.auto()
    EXPONENT = enum.auto()
    DILUTED = enum.auto()
    RANKED = enum.auto()
    AVERAGED = enum.auto()


class Row(NamedTuple):
    demand: Demand
    reason: Reason
    passes: Set[Form]  # From these ops' results to their operands.


_LINEAR = {Form.LINEAR, Form.COMPLEMENT, Form.JOIN}
_SUMS = {Form.SUM, Form.STREAM}
_ALL_LINEAR = _LINEAR | _SUMS | {Form.MIX}
_BENDS = {Form.CLIP, Form.BLEND, Form.GATE, Form.SQUARE}
_UNDILUTED = _LINEAR | _BENDS | {Form.CURVE}
_OPERANDS, _RESULT, _ACCUMULATOR = Demand.OPERANDS, Demand.RESULT, Demand.ACCUMULATOR

TABLE = {
    Cause.INDEX: Row(_OPERANDS, Reason.INDEX, _ALL_LINEAR | _BENDS),
    Cause.ANGLE: Row(_OPERANDS, Reason.ANGLE, _ALL_LINEAR | _BENDS),
    Cause.DIFFERENCE: Row(_OPERANDS, Reason.DIFFERENCE, _ALL_LINEAR | _UNDILUTED),
    # Every norm takes the root of a sum of squares, so only an edge that is not summed passes one.
    Cause.EDGE: Row(_OPERANDS, Reason.DOMAIN, _LINEAR | {Form.MIX, Form.CLIP, Form.SQUARE}),
    Cause.DOMAIN: Row(_OPERANDS, Reason.DOMAIN, _ALL_LINEAR | {Form.CLIP}),
    Cause.RECURRENCE: Row(_OPERANDS, Reason.RECURRENCE, _ALL_LINEAR | {Form.BLEND}),
    Cause.FACTORED: Row(_OPERANDS, Reason.FACTORED, _ALL_LINEAR | _UNDILUTED),
    Cause.FEEDS_EXACT: Row(
        _OPERANDS, Reason.FEEDS_EXACT, _LINEAR | {Form.SUM, Form.MIX, Form.SQUARE}
    ),
    Cause.COMPARED: Row(_RESULT, Reason.COMPARED, _UNDILUTED | {Form.STREAM}),
    Cause.READ_EXACTLY: Row(_RESULT, Reason.READ_EXACTLY, _UNDILUTED | {Form.STREAM}),
    Cause.RETURNED: Row(_RESULT, Reason.RETURNED, _UNDILUTED),
    Cause.CARRIED: Row(_RESULT, Reason.CARRIED, _UNDILUTED),
    Cause.DIVISOR: Row(_RESULT, Reason.DIVISOR, _LINEAR | _SUMS | {Form.CLIP}),
    Cause.SCALED_DOWN: Row(
        _RESULT, Reason.SCALED_DOWN, _LINEAR | {Form.STREAM, Form.CLIP, Form.BLEND}
    ),
    Cause.SCORES: Row(_ACCUMULATOR, Reason.SCORES, _UNDILUTED | _SUMS),
    Cause.EXPONENT: Row(_ACCUMULATOR, Reason.EXPONENT, _UNDILUTED | _SUMS),
    Cause.DILUTED: Row(_ACCUMULATOR, Reason.DILUTED, _UNDILUTED | _SUMS),
    # These matter to some kinds of product only, which `guards.py` picks.
    Cause.RANKED: Row(Demand.NOTHING, Reason.ROUTER, _UNDILUTED - {Form.SQUARE} | {Form.SUM}),
    Cause.AVERAGED: Row(Demand.NOTHING, Reason.AVERAGED, _LINEAR | _SUMS),
}

_EXACT = {cause for cause, row in TABLE.items() if row.demand is _OPERANDS}
_ENDS = {Cause.RETURNED, Cause.CARRIED}  # No reader is known, as opposed to a sensitive one.
# At these ops, any of these causes raises this one.
BECOMES = (
    ({Form.SUM}, {Cause.COMPARED, Cause.READ_EXACTLY}, Cause.DILUTED),
    (_SUMS, _ENDS, Cause.DILUTED),
    ({Form.JOIN, Form.STREAM}, _ENDS, Cause.AVERAGED),
    (_SUMS, {Cause.EDGE}, Cause.DOMAIN),
    ({Form.COMPLEMENT}, {Cause.DOMAIN}, Cause.EDGE),
    ({Form.PRODUCT}, _EXACT, Cause.FEEDS_EXACT),
    # A Gram matrix of rounded rows is still one, and factors as well.
    ({Form.GRAM}, _EXACT - {Cause.FACTORED}, Cause.FEEDS_EXACT),
)


class Need(NamedTuple):
    causes: frozenset[Cause] = frozenset()
    choices: int = 0  # With `RANKED`, the fewest that the value is ranked among.

    @classmethod
    def of(cls, *causes: Cause) -> "Need":
        return cls(frozenset(causes))

    def join(self, other: "Need") -> "Need":
        fewest = min(self.choices or other.choices, other.choices or self.choices)
        return Need(self.causes | other.causes, fewest)

    def plus(self, *causes: Cause) -> "Need":
        return Need(self.causes.union(causes), self.choices)

    def through(self, form: Form) -> "Need":
        """What is left for the operands of an op whose result has this need."""
        causes = _through(self.causes, form)
        return Need(causes, self.choices if Cause.RANKED in causes else 0)

    @property
    def demand(self) -> Demand:
        return max((TABLE[cause].demand for cause in self.causes), default=Demand.NOTHING)

    def why(self, least: Demand) -> Reason | None:
        """The reason for a demand, if some cause makes it."""
        rows = (TABLE[cause] for cause in sorted(self.causes))
        return next((row.reason for row in rows if row.demand >= least), None)


@functools.cache
def _through(causes: frozenset[Cause], form: Form) -> frozenset[Cause]:
    raised = (new for forms, old, new in BECOMES if form in forms and causes & old)
    return frozenset(raised).union(cause for cause in causes if form in TABLE[cause].passes)
