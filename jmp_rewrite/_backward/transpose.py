"""From the graph that maps tangents to the backward pass, which recomputes what was not saved."""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import compress

from jax.extend.core import primitives

from jmp_rewrite._backward import by_jax, pinning
from jmp_rewrite._compat import Aval
from jmp_rewrite._cost.fusion import reads_from_memory
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, dependents, needed_for
from jmp_rewrite._ir.ops import Cost
from jmp_rewrite._ir.reasons import Note, Reason
from jmp_rewrite._kernels.products import half_product_p

_BARRIER = Note(Reason.RECOMPUTED, added=True)


def transpose(
    graph: Graph,
    linear: Sequence[bool],
    computed: Sequence[bool],
    cotangents: Sequence[Aval | None],
) -> tuple[Graph, list[bool]]:
    """A graph from the other inputs and the cotangents, and which inputs it has cotangents for.

    `computed` tells the saved values that the forward pass made from those that it was given.
    """
    tangents, made = ([*compress(graph.inputs, flags)] for flags in (linear, computed))
    transposer = _Transposer(graph, tangents, set(made))
    inputs = list(transposer.saved.values())
    for v, aval in zip(graph.outputs, cotangents, strict=True):
        if aval is not None:
            inputs.append(Value(aval))
            transposer.accumulate(v, inputs[-1], v.node)
    for node in reversed(graph.nodes):
        if any(v in transposer.cotangents for v in node.outputs):
            transposer.visit(node)
    found = [transposer.cotangents.get(v) for v in graph.inputs]
    outputs = [v for v in found if v]
    return Graph(inputs, transposer.builder.nodes, outputs), [v is not None for v in found]


class _Transposer:
    def __init__(self, graph: Graph, tangents: Sequence[Value], computed: set[Value]) -> None:
        self.builder, self.linear = Builder(), dependents(graph.nodes, tangents)
        self.saved = {v: Value(v.aval) for v in graph.inputs if v not in self.linear}
        self.cotangents: dict[Value, Value] = {}
        linear = [node for node in graph.nodes if node.outputs[0] in self.linear]
        fused = (v for n in linear if not reads_from_memory(n) for v in n.inputs)
        shared = needed_for([v for v in fused if v not in self.linear])
        self._hidden = pinning.behind_barriers(shared, computed)
        self._known: dict[Value, Value] = {}
        self._rounded: dict[Value, Value] = {}

    def accumulate(self, value: Value, cotangent: Value, source: Node | None) -> None:
        if value not in self.linear:
            return
        if earlier := self.cotangents.get(value):
            site, note = (source.site, Note(Reason.ARITHMETIC)) if source else (None, None)
            add = primitives.add_jaxvals_p
            (cotangent,) = self.builder.add(add, [earlier, cotangent], [earlier.aval], site, note)
        self.cotangents[value] = cotangent

    def visit(self, node: Node) -> None:
        cotangents = [self.cotangents.pop(v, None) for v in node.outputs]
        if node.primitive is half_product_p and cotangents[0]:
            in_half = {**node.params, "dtype": node.params["product"].half}
            node = dataclasses.replace(node, params=in_half)
            cotangents = [self._in_half(node, cotangents[0])]
        linear = tuple(i for i, v in enumerate(node.inputs) if v in self.linear)
        piece = by_jax.transpose(node, linear, tuple(ct and ct.aval for ct in cotangents))
        known = [v for v in node.inputs if v not in self.linear]
        wanted = [v for v, p in zip(known, piece.inputs, strict=False) if piece.readers[p]]
        given: Sequence[Value] = [ct for ct in cotangents if ct]
        if reads_from_memory(node):
            values, given = self._just_in_time(node, wanted, given)
        else:
            values = self._recompute(wanted)
        copy = functools.partial(self.builder.copy, site=node.site, note=node.note)
        results = self.builder.inline(piece, [*(values.get(v, v) for v in known), *given], copy)
        for i, cotangent in zip(linear, results, strict=True):
            self.accumulate(node.inputs[i], cotangent, node)

    def _in_half(self, product: Node, cotangent: Value) -> Value:
        """Both backward products of one that returns float32 read the same rounded cotangent."""
        half, note = product.params["dtype"], product.note and product.note._replace(added=True)
        if cotangent.dtype != half and cotangent not in self._rounded:
            self._rounded[cotangent] = self.builder.cast(cotangent, half, product.site, note)
        return self._rounded.get(cotangent, cotangent)

    def _just_in_time(
        self, node: Node, wanted: Sequence[Value], cotangents: Sequence[Value]
    ) -> tuple[dict[Value, Value], Sequence[Value]]:
        steps = needed_for(wanted)
        values = {v: self.saved[v] for n in (node, *steps) for v in n.inputs if v in self.saved}
        # XLA would otherwise recompute an operand early, and keep its float32 intermediates.
        if any(step.op.cost is not Cost.VIEW for step in steps):
            held = pinning.sources(steps)
            together = [*(values[v] for v in held), *cotangents]
            pinned = self.builder.barrier(together, node.site, _BARRIER)
            values.update(zip(held, pinned, strict=False))
            cotangents = pinned[len(held) :]
        self._copy(steps, values)
        return values, cotangents

    def _recompute(self, wanted: Sequence[Value]) -> dict[Value, Value]:
        steps = needed_for(wanted, self._known)
        for v in [*wanted, *(v for step in steps for v in step.inputs)]:
            if v in self.saved and v not in self._known:
                self._known[v] = self.saved[v]
                if v in self._hidden:
                    (self._known[v],) = self.builder.barrier([self.saved[v]], None, _BARRIER)
        self._copy(steps, self._known)
        return self._known

    def _copy(self, steps: Sequence[Node], values: dict[Value, Value]) -> None:
        for step in steps:
            site = step.site and step.site._replace(recomputed=True)
            results = self.builder.copy(step, [values.get(v, v) for v in step.inputs], site=site)
            values.update(zip(step.outputs, results, strict=True))
