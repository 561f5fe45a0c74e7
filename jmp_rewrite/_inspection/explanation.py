"""`explain`: what runs in which dtype, and why."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jmp_rewrite._inspection import display, formats, fusions, memory
from jmp_rewrite._inspection.display import Table, short
from jmp_rewrite._inspection.fusions import Fusion
from jmp_rewrite._inspection.memory import Memory
from jmp_rewrite._inspection.program import Program, Subject
from jmp_rewrite._inspection.saved import Saved, saved_values
from jmp_rewrite._inspection.walk import Visit
from jmp_rewrite._ir.ops import OPS, Family
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._policy import FULL_DTYPES, HALF_DTYPES, Policy

_PRODUCTS = {name for name, op in OPS.items() if op.family is Family.PRODUCT}
_HALVES = (*HALF_DTYPES, "float8")  # How their names begin.
_LAYERS, _KEPT, _SAVED = 14, 6, 5  # Rows that fit one screen.


@dataclasses.dataclass(frozen=True)
class OpRow:
    primitive: str
    dtype: np.dtype | None  # Of a product's operands, or of another op's arithmetic.
    reason: str
    path: str
    source: str
    result_dtype: np.dtype | None  # As it is stored.
    flops: int  # Of a product, with loop lengths counted.
    backward: bool = False  # It runs in the backward pass.


@dataclasses.dataclass(frozen=True)
class Remark:
    reason: str
    path: str
    source: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report(display.Displayed):
    """What `explain` found. Print it, or show it in a notebook."""

    policy: Policy
    ops: Sequence[OpRow]
    casts: int
    saved: Sequence[Saved] = ()
    fusions: Sequence[Fusion] = ()
    memory: Memory = dataclasses.field(default_factory=Memory)
    remarks: Sequence[Remark] = ()
    weights: Sequence[formats.Weight] = ()
    _float8: Sequence[Reason] = ()  # Under float8, each product's.

    @property
    def half_flop_fraction(self) -> float:
        """The share of product FLOPs with half operands, and zero if there are none at all."""
        return half_flop_fraction(self.ops)

    def to_records(self) -> list[dict[str, Any]]:
        """The ops as plain dicts, for JSON or a data frame."""
        return display.records(self.ops)

    def _blocks(self) -> list[str | Table]:
        products = [op for op in self.ops if op.primitive in _PRODUCTS]
        total = sum(op.flops for op in products)
        names = display.layers([p.path for p in products], [p.source for p in products], _LAYERS)
        groups = defaultdict(list)
        for name, op in zip(names, products, strict=True):
            groups[name].append(op)

        def share(ops: Sequence[OpRow]) -> str:
            return f"{sum(op.flops for op in ops) / max(total, 1):.1%}"

        by_layer = [
            [name, str(len(ops)), share(ops), f"{half_flop_fraction(ops):.1%}"]
            for name, ops in groups.items()
        ]
        kept = sorted((op for op in products if op.dtype == "float32"), key=lambda op: -op.flops)
        kept_rows = [[op.path, share([op]), short(op.source), op.reason] for op in kept]
        float8 = [[str(count), why.value] for why, count in Counter(self._float8).most_common()]
        fused = _counted(
            (f.kind, f.kernel or "none", short(f.source), f.reason) for f in self.fusions
        )
        remarks = _counted((short(row.source), row.reason) for row in self.remarks)
        weights = _counted(  # Alike layers share a row, and what was left alone comes first.
            (re.sub(r"\d+", "*", w.path), str(w.shape), str(w.bits), w.reason)
            for w in sorted(self.weights, key=lambda w: -w.bits)
        )
        return [
            f"{self.policy.dtype}: {self.half_flop_fraction:.1%} of {total:.3g} product FLOPs in "
            f"half; {len(products)} products, {len(self.ops)} ops, {self.casts} casts added.",
            Table("By layer", ["layer", "products", "FLOPs", "in half"], by_layer, _LAYERS),
            Table("Products kept in float32", ["path", "FLOPs", "source", "why"], kept_rows, _KEPT),
            Table("Float8", ["products", "why"], float8),
            Table(
                "Attention and losses", ["count", "kind", "kernel", "source", "why"], fused, _KEPT
            ),
            Table("Adapters, codes and caches", ["count", "source", "what"], remarks, _KEPT),
            Table("Weights", ["count", "array", "shape", "bits", "why"], weights, 2 * _LAYERS),
            self._saved_table(),
            *self.memory.blocks(total),
        ]

    def _saved_table(self) -> Table:
        rows = [
            [row.path, str(row.dtype), f"{row.bytes:,}", short(row.source)]
            for row in sorted(self.saved, key=lambda row: -row.bytes)
        ]
        title = f"Saved for the backward pass, {sum(row.bytes for row in self.saved):,} bytes"
        return Table(title, ["path", "dtype", "bytes", "source"], rows, _SAVED)


def _counted(rows: Iterable[tuple[str, ...]]) -> list[list[str]]:
    """Each row once, after the number of times that it occurs."""
    return [[str(count), *cells] for cells, count in Counter(rows).items()]


def explain(
    fun: Callable[..., Any], *, dtype: DTypeLike | None = None, policy: Policy | None = None
) -> Callable[..., Report]:
    """Reports what `autocast` would do with `fun`, from shapes alone.

        >>> import jax, jmp_rewrite as amp
        >>> x = jax.ShapeDtypeStruct((8, 8), "float32")
        >>> amp.explain(lambda x: x @ x, dtype="bfloat16")(x).half_flop_fraction
        1.0

    `fun` is float32 code, or a function that calls `autocast`, whose arguments are the defaults.
    Pass `jax.grad(autocast(loss))` or a whole train step to cover the backward pass, and to
    see in `Report.memory` whether it will fit the policy's device.

    Returns:
        A function of `fun`'s arguments, or of their `jax.ShapeDtypeStruct`s, that gives the report.
    """
    subject = Subject.of(fun, dtype, policy)._replace(abstract=True)
    return lambda *args, **kwargs: _report(subject.look(args, kwargs))


def _report(program: Program) -> Report:
    policy, visits = program.policy, program.visits
    added = (v.node for v in visits if v.note.added)
    casts = sum(node.is_cast and node.inputs[0].scalar is None for node in added)
    fused = fusions.rows(visits)
    may_tile = policy.dtype not in FULL_DTYPES and not policy.tile_bytes
    if may_tile and any(map(fusions.is_huge, visits)):
        tiled = program.under(dataclasses.replace(policy, tile_bytes=fusions.HUGE_BYTES))
        fused = fusions.with_advice(fused, fusions.rows(tiled.visits))
    for_a_gpu = memory.with_a_device(policy)
    sized = program if for_a_gpu == policy else program.under(for_a_gpu)
    saved = list(saved_values(sized.graph))
    estimate = memory.estimate(sized, sum(row.bytes for row in saved))
    remarks, weights = _remarks(visits), formats.rows(program.subject)
    float8 = [v.note.reason for v in visits if policy.dtype == "float8" and v.node.is_product]
    return Report(policy, op_rows(program), casts, saved, fused, estimate, remarks, weights, float8)


def _remarks(visits: Sequence[Visit]) -> list[Remark]:
    """Those of products and calls. A product's casts and its derivative have the same site."""
    found = (
        Remark(remark.value, v.path, v.source)
        for v in visits
        if v.node.holds_products and not v.site.backward
        for remark in v.site.remarks
    )
    return list(dict.fromkeys(found))


def op_rows(program: Program) -> list[OpRow]:
    off = program.policy.dtype in FULL_DTYPES
    return [_row(v, off) for v in program.visits if not v.node.bodies and not v.note.added]


def _row(visit: Visit, off: bool) -> OpRow:
    node = visit.node
    values = node.inputs[:2] if node.is_product else [*node.outputs, *node.inputs]
    dtypes = [v.dtype for v in values if v.dtype is not None] or [None]
    result = next(iter(node.outputs), None)
    store = result and visit.graph.only_reader(result)
    if store and store.rounds and store.note and store.note.added and store.note.operand is None:
        result = store.outputs[0]
    return OpRow(
        primitive=node.name,
        dtype=max(dtypes, key=lambda dtype: dtype.itemsize) if node.is_product else dtypes[0],
        reason=Reason.OFF.value if off else visit.reason,
        path=visit.path,
        source=visit.source,
        result_dtype=result.dtype if result else None,
        flops=visit.flops,
        backward=visit.site.backward,
    )


def half_flop_fraction(ops: Sequence[OpRow]) -> float:
    half = sum(op.flops for op in ops if op.flops and str(op.dtype).startswith(_HALVES))
    return half / max(sum(op.flops for op in ops), 1)
