"""Whether a step will fit: its peak memory from shapes, what it recomputes, and what would help."""

import bisect
import dataclasses
import functools
import inspect
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jmp_rewrite._budget import in_units
from jmp_rewrite._cost.fusion import buffer_of
from jmp_rewrite._cost.roofline import flops_of
from jmp_rewrite._cost.timeline import timeline
from jmp_rewrite._devices import Device
from jmp_rewrite._inspection import display
from jmp_rewrite._inspection.display import Table
from jmp_rewrite._inspection.program import Program
from jmp_rewrite._inspection.walk import walk
from jmp_rewrite._ir import build
from jmp_rewrite._ir.graph import Graph, Value, memoized, pruned, size_of
from jmp_rewrite._policy import FULL_DTYPES, Policy

_BUDGETS = [n / 20 for n in range(20)]
_MARGIN = 0.1  # Of a device's memory: for the runtime, and for the estimate's error.
_LAYERS = 6
_pruned = memoized(pruned)


@dataclasses.dataclass(frozen=True)
class Recomputed:
    path: str
    source: str
    flops: int


@dataclasses.dataclass(frozen=True, repr=False)
class Memory(display.Displayed):
    """Estimated bytes, summed over all devices."""

    arguments: int = 0
    saved: int = 0  # For the backward pass.
    peak: int = 0  # With the arguments and the results.
    by_argument: Mapping[str, int] = dataclasses.field(default_factory=dict)
    recomputed: Sequence[Recomputed] = ()  # The products that the backward pass runs again.
    advice: str = ""  # If the device has less than the peak.

    def _blocks(self) -> list[str | Table]:
        return self.blocks(None)

    def blocks(self, total_flops: int | None) -> list[str | Table]:
        saved = min(self.saved, self.peak - self.arguments)  # XLA may store a value's parts only.
        parts = {
            **self.by_argument,
            "saved for the backward pass": saved,
            "temporaries, results and constants": self.peak - self.arguments - saved,
        }
        rows = [[name, in_units(size)] for name, size in parts.items() if size]
        return [
            Table(f"Memory, about {in_units(self.peak)} at its peak", ["what", "size"], rows),
            self._recomputed_table(total_flops),
            *filter(None, [self.advice]),
        ]

    def _recomputed_table(self, total_flops: int | None) -> Table:
        paths, sources = [r.path for r in self.recomputed], [r.source for r in self.recomputed]
        flops: Counter[str] = Counter()
        for name, row in zip(display.layers(paths, sources, _LAYERS), self.recomputed, strict=True):
            flops[name] += row.flops
        added = flops.total()
        share = f", or {added / max(total_flops - added, 1):.1%}" if total_flops else ""
        rows = [[name, f"{count:.3g}"] for name, count in flops.most_common()]
        return Table(
            f"Recomputed, adding {added:.3g} FLOPs{share}", ["layer", "FLOPs"], rows, _LAYERS
        )


def with_a_device(policy: Policy) -> Policy:
    """A policy that names a GPU's kernel is not meant for the CPU that it is explained on."""
    is_for_a_gpu = policy.attention in ("cudnn", "tokamax") and policy.dtype not in FULL_DTYPES
    lacks_one = policy.device is None and Device.named(None).platform == "cpu"
    return dataclasses.replace(policy, device="H100") if is_for_a_gpu and lacks_one else policy


def estimate(program: Program, saved: int) -> Memory:
    graph = _graph_of(program)
    by_argument: Counter[str] = Counter()
    names = _argument_names(program.subject.fun, program.traced.names)
    for name, v in zip(names, graph.inputs[program.traced.closed_over :], strict=True):
        by_argument[name] += v.bytes
    visits = list(walk(graph))
    recomputed = [
        Recomputed(visit.path, visit.source, visit.repeats * flops)
        for visit in visits
        if visit.site.recomputed and (flops := flops_of(visit.node))
    ]
    has_gradient = any(visit.site.backward for visit in visits)
    return Memory(
        arguments=by_argument.total(),
        saved=saved,
        peak=_peak(graph),
        by_argument=dict(by_argument),
        recomputed=recomputed,
        advice=_advice(program, has_gradient),
    )


def _graph_of(program: Program) -> Graph:
    """With its kernels whole: the ops that they stand for would hold more."""
    return _pruned(build.restore(program.traced.jaxpr))


def _peak(graph: Graph) -> int:
    line = timeline(graph)
    results = list(_fresh_results(line.graph, _donated(graph)))
    ends = sum(v.bytes for v in (*graph.inputs, *results))
    return ends + line.temporaries(dict.fromkeys(map(buffer_of, results)))


def _donated(graph: Graph) -> Sequence[Value]:
    """What a jitted step says. Any other is taken to donate whatever it updates."""
    if [node.name for node in graph.nodes] != ["jit"]:
        return graph.inputs
    (call,) = graph.nodes
    return [v for v, flag in zip(call.inputs, call.params["donated_invars"], strict=True) if flag]


def _fresh_results(graph: Graph, donated: Sequence[Value]) -> Iterator[Value]:
    """Those that take no argument's place. A gradient never does, even if it is zero."""
    spare = Counter((v.shape, v.dtype) for v in donated)
    for v in graph.outputs:
        node = buffer_of(v).node
        is_a_gradient = v.scalar == 0 or (node and node.site and node.site.backward)
        if spare[v.shape, v.dtype] and not is_a_gradient:
            spare[v.shape, v.dtype] -= 1
        else:
            yield v


def _argument_names(fun: Callable[..., Any], leaves: Sequence[str]) -> list[str]:
    """For each array, the parameter of `fun` that holds it."""
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):  # A function that is not written in Python.
        parameters = []
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

    def name(leaf: str) -> str:
        if found := re.match(r"args\[(\d+)\]", leaf):
            return positional[int(found[1])] if int(found[1]) < len(positional) else found[0]
        if found := re.match(r"kwargs\['(.*?)'\]", leaf):
            return found[1]
        return "the function's own arrays" if leaf.startswith("fun") else "the modules' state"

    return list(map(name, leaves))


def _advice(program: Program, has_gradient: bool) -> str:
    policy = program.policy
    device = Device.named(policy.device)
    if not (capacity := device.memory_bytes) or (peak := _on_each_device(program)) <= capacity:
        return ""
    problem = (
        f"It needs about {in_units(peak)}, and one {device.device_kind} has {in_units(capacity)}."
    )
    if not has_gradient or policy.dtype in FULL_DTYPES:
        return problem

    @functools.cache
    def peak_with(budget: float) -> int:
        with warnings.catch_warnings(action="ignore"):  # They are not about the user's policy.
            budgeted = dataclasses.replace(policy, memory_budget=budget)
            return _on_each_device(program.under(budgeted, labelled=False))

    usable, margin = (1 - _MARGIN) * capacity, f"{_MARGIN:.0%} left free for the runtime"
    if (least := peak_with(0.0)) > usable:
        return (
            f"{problem} No memory_budget fits with {margin}: the least needs {in_units(least)}. "
            "Use a smaller batch or more devices, or shrink the arguments with "
            "with_master_weights and with_8bit_state."
        )
    budget = _BUDGETS[bisect.bisect(_BUDGETS, usable, lo=1, key=peak_with) - 1]
    return (
        f"{problem} With {margin}, Policy(memory_budget={budget:g}) would fit, in "
        f"{in_units(peak_with(budget))}."
    )


def _on_each_device(program: Program) -> int:
    """The arguments are placed as their shardings say, and all else is spread evenly."""
    graph, devices, own = _graph_of(program), 1, 0
    for x, v in zip(program.traced.inputs, graph.inputs, strict=True):
        sharding = getattr(x, "sharding", None) if v.size else None
        own += v.bytes * size_of(sharding.shard_shape(v.shape)) // v.size if sharding else v.bytes
        devices = max(devices, sharding.num_devices if sharding else 1)
    return own + math.ceil((_peak(graph) - sum(v.bytes for v in graph.inputs)) / devices)
