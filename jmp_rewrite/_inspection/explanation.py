"""`explain`: what runs in which dtype, and why."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Literal
from jax.typing import DTypeLike

from jmp_rewrite import _switches
from jmp_rewrite._compat import dtype_of
from jmp_rewrite._inspection import display
from jmp_rewrite._inspection.display import Table
from jmp_rewrite._inspection.program import Subject
from jmp_rewrite._inspection.walk import Visit, walk
from jmp_rewrite._policy import FULL_DTYPES, HALF_DTYPES, Policy
from jmp_rewrite._rewrite import paths
from jmp_rewrite._rewrite.facts import Rules
from jmp_rewrite._rewrite.op_classes import PRODUCTS
from jmp_rewrite._rewrite.plan import plan_function

_LAYERS, _KEPT = 14, 6  # Rows that fit one screen.


@dataclasses.dataclass(frozen=True)
class Op:
    primitive: str
    dtype: Any  # Of a product's operands, or of another op's arithmetic.
    reason: str
    path: str
    source: str
    result_dtype: Any  # As it is stored.
    flops: int  # Of a product, with loop lengths counted.


@dataclasses.dataclass(frozen=True, repr=False)
class Report(display.Displayed):
    """What `explain` found. Print it, or show it in a notebook."""

    policy: Policy
    ops: Sequence[Op]
    casts: int

    @property
    def half_flop_fraction(self) -> float:
        """The share of product FLOPs with half operands, and zero if there are none at all."""
        return _half_fraction(self.ops)

    def to_records(self) -> list[dict[str, Any]]:
        """The ops as plain dicts, for JSON or a data frame."""
        return display.records(self.ops)

    def _blocks(self) -> list[str | Table]:
        products = [op for op in self.ops if op.primitive in PRODUCTS]
        total = sum(op.flops for op in products)
        names = display.layers([p.path for p in products], [p.source for p in products], _LAYERS)
        groups = defaultdict(list)
        for name, op in zip(names, products, strict=True):
            groups[name].append(op)

        def share(ops: Sequence[Op]) -> str:
            return f"{sum(op.flops for op in ops) / max(total, 1):.1%}"

        by_layer = [
            [name, str(len(ops)), share(ops), f"{_half_fraction(ops):.1%}"]
            for name, ops in groups.items()
        ]
        kept = sorted((op for op in products if op.dtype == "float32"), key=lambda op: -op.flops)
        kept_rows = [[op.path, share([op]), display.short(op.source), op.reason] for op in kept]
        return [
            f"{self.policy.dtype}: {self.half_flop_fraction:.1%} of {total:.3g} product FLOPs in "
            f"half; {len(products)} products, {len(self.ops)} ops, {self.casts} casts added.",
            Table("By layer", ["layer", "products", "FLOPs", "in half"], by_layer, _LAYERS),
            Table("Products kept in float32", ["path", "FLOPs", "source", "why"], kept_rows, _KEPT),
        ]


def explain(
    fun: Callable[..., Any], *, dtype: DTypeLike | None = None, policy: Policy | None = None
) -> Callable[..., Report]:
    """Reports what `autocast` would do with `fun`, from shapes alone.

        >>> import jax, jmp_rewrite as amp
        >>> x = jax.ShapeDtypeStruct((8, 8), "float32")
        >>> amp.explain(lambda x: x @ x, dtype="bfloat16")(x).half_flop_fraction
        1.0

    An `autocast` around `fun` is unwrapped, and its arguments are the defaults. Pass
    `jax.grad(fun)` to cover the backward pass.

    Returns:
        A function of `fun`'s arguments, or of their `jax.ShapeDtypeStruct`s, that gives the report.
    """
    subject = Subject.of(fun, dtype, policy)

    def report(*args: Any, **kwargs: Any) -> Report:
        jaxpr, resolved = subject.trace(args, kwargs, abstract=True).jaxpr, subject.policy()
        if _switches.switched_off() or resolved.dtype in FULL_DTYPES:
            resolved = dataclasses.replace(resolved, dtype="float32")
            plan = plan_function(jaxpr, Rules.of("bfloat16", {}), paths.Kept("autocast is off"))
        else:
            plan = subject.autocast.plan(jaxpr, resolved)
        visits = list(walk(jaxpr, plan))
        ops = [_row(visit, plan.half) for visit in visits if not visit.step.bodies]
        widened_outputs = sum(plan.out_half)
        return Report(resolved, ops, sum(map(_casts, visits)) + widened_outputs)

    return report


def _row(visit: Visit, half: Any) -> Op:
    step, eqn = visit.step, visit.step.eqn
    stored = half if any(step.stores_half) else next(map(dtype_of, eqn.outvars), None)
    name = eqn.primitive.name
    return Op(name, visit.dtype, step.reason, visit.path, visit.source, stored, visit.flops)


def _casts(visit: Visit) -> int:
    step = visit.step
    reads = zip(step.eqn.invars, visit.half_operands, step.reads_half, strict=True)
    stores = zip(step.makes_half, step.stores_half, strict=True)
    changed = {v for v, stored, read in reads if stored != read and not isinstance(v, Literal)}
    return len(changed) + sum(made != stored for made, stored in stores)


def _half_fraction(ops: Sequence[Op]) -> float:
    half = sum(op.flops for op in ops if op.flops and str(op.dtype) in HALF_DTYPES)
    return half / max(sum(op.flops for op in ops), 1)
