"""The format of each large array of a quantized model, and why one was left alone."""

import dataclasses
import math

import jax

from jmp_rewrite import _boundary
from jmp_rewrite._inputs import quantize
from jmp_rewrite._inputs.tracing import TracedCall
from jmp_rewrite._inputs.weights import Refusal
from jmp_rewrite._inspection.program import Subject
from jmp_rewrite._quantized import Quantized, is_quantized


@dataclasses.dataclass(frozen=True)
class Weight:
    path: str  # In its argument, as `keep` matches it.
    shape: tuple[int, ...]
    bits: int
    reason: str


def rows(subject: Subject) -> list[Weight]:
    """For the arguments that hold a `Quantized`."""
    if not _boundary.quantized_in((subject.args, subject.kwargs)):
        return []
    call = TracedCall.of(subject.fun, subject.given, subject.args, subject.kwargs)
    arguments = list(filter(_boundary.quantized_in, call.arguments))
    paths, layouts = quantize.paths_of(arguments), quantize.layouts(call, 8)
    found = []
    for key, x in {id(x): x for x in jax.tree.leaves(arguments, is_quantized)}.items():
        if is_quantized(x):
            found.append(Weight(paths[key][0], x.shape, x.bits, _described(x)))
        elif layout := layouts.get(key):
            why = layout.reason if isinstance(layout, Refusal) else "it could be quantized"
            found.append(Weight(paths[key][0], x.shape, 8 * x.dtype.itemsize, f"left alone: {why}"))
    return found


def _described(x: Quantized) -> str:
    group = math.prod(x.codes.shape) * 8 // x.bits // math.prod(x.scales.shape)
    return (
        f"a scale for each {group} along axis {x.axis}, {8 * x.nbytes / x.size:.2f} bits a weight"
    )
