"""Finds product, scores, softmax, product by the roles of their axes, for a kernel to take."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jmp_rewrite._fuse import kernel_call
from jmp_rewrite._fuse.kernel_call import Roles
from jmp_rewrite._fuse.layouts import Axis, Factors, Layout, times_ones
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._fuse.options import Fusion, Options
from jmp_rewrite._fuse.scores import Refused, Scores
from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, pruned

_MAX_CHAIN = 24  # Ops between a softmax and either product.
_NO_EFFECT = ("convert_element_type", "copy", "name", "sharding_constraint")


class _Chain(NamedTuple):
    """From the first product to the second: each node, and its operand that holds the scores."""

    first: Node
    steps: list[tuple[Node, Value]]

    @property
    def nodes(self) -> list[Node]:
        return [self.first, *(node for node, _ in self.steps)]


def fuse_attention(graph: Graph, options: Options, masks: Masks) -> Graph:
    """Fuses each attention, or notes in its first product's site why not."""
    calls: dict[Node, kernel_call.KernelCall] = {}
    notes: dict[Node, Fusion] = {}
    for softmax in unclaimed_softmaxes(graph):
        if not (chain := _chain(graph, softmax)):
            continue
        try:
            if not (match := _match(chain, softmax, masks)):
                continue
            _check(graph, chain, options)
            if isinstance(match, Refused):
                raise match
            calls[chain.nodes[-1]] = kernel_call.choose(
                *match, chain.first, chain.nodes[-1], options
            )
        except Refused as refusal:
            notes[chain.first] = Fusion("attention", None, str(refusal))
            notes[softmax] = CLAIMED
    if not calls and not notes:
        return graph
    builder = Builder()
    new: dict[Value, Value] = {}
    for node in graph.nodes:
        if call := calls.get(node):
            results = call.add_to(builder, [new.get(v, v) for v in call.operands])
        else:
            site = (
                node.site._replace(fusion=notes[node]) if node in notes and node.site else node.site
            )
            results = builder.copy(node, [new.get(v, v) for v in node.inputs], site=site)
        new.update(zip(node.outputs, results, strict=True))
    return pruned(Graph(graph.inputs, builder.nodes, [new.get(v, v) for v in graph.outputs]))


CLAIMED = Fusion("", None, "")  # Marks a softmax whose attention has been looked at.


def unclaimed_softmaxes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if node.name == "softmax" and node.site and not node.site.fusion and node.inputs[0].shape:
            yield node


def calls_around(graph: Graph, softmax: Node) -> list[Node]:
    """The calls that its operand comes from or its result goes to, with no product between."""
    ends = (
        _search(softmax, step, lambda node: node.holds_products or bool(node.call))
        for step in (_makers, _readers(graph))
    )
    return [path[-1][0] for path in ends if path and path[-1][0].call]


def is_open(graph: Graph, softmax: Node) -> bool:
    """Whether a product on either side of it could be in the graph's caller."""
    steps = _makers, _readers(graph)
    return not all(_search(softmax, step, lambda node: node.holds_products) for step in steps)


def _makers(node: Node) -> Iterator[tuple[Node, Value]]:
    return ((v.node, v) for v in node.inputs if v.node and _is_like(v, node.outputs[0]))


def _readers(graph: Graph) -> Callable[[Node], Iterator[tuple[Node, Value]]]:
    def step(node: Node) -> Iterator[tuple[Node, Value]]:
        v = node.outputs[0]
        for reader in filter(None, graph.readers[v]):
            if reader.holds_products or any(_is_like(out, v) for out in reader.outputs[:1]):
                yield reader, v

    return step


def _is_like(value: Value, scores: Value) -> bool:
    return value.size == scores.size and value.is_inexact


def _search(
    start: Node, step: Callable[[Node], Iterator[tuple[Node, Value]]], ends: Callable[[Node], bool]
) -> list[tuple[Node, Value]]:
    """The shortest path to a node that `ends`, with the value that links each node to the last."""
    paths: dict[Node, list[tuple[Node, Value]]] = {start: []}
    pending = [start]
    for node in pending:
        for link in step(node) if len(paths[node]) < _MAX_CHAIN else ():
            if ends(link[0]):
                return [*paths[node], link]
            if link[0] not in paths:
                paths[link[0]] = [*paths[node], link]
                pending.append(link[0])
    return []


def _chain(graph: Graph, softmax: Node) -> _Chain | None:
    ends = lambda node: node.holds_products and times_ones(node) is None
    before, after = _search(softmax, _makers, ends), _search(softmax, _readers(graph), ends)
    if not before or not after or {before[-1][0].name, after[-1][0].name} != {"dot_general"}:
        return None
    if not all(
        isinstance(n, int) and n
        for end in (before, after)
        for v in end[-1][0].inputs
        for n in v.shape
    ):
        return None
    readers = [softmax, *(node for node, _ in before[:-1])]
    steps = [(reader, v) for reader, (_, v) in zip(readers, before, strict=True)]
    return _Chain(before[-1][0], [*reversed(steps), *after])


def _check(graph: Graph, chain: _Chain, options: Options) -> None:
    if options.attention == "off":
        raise Refused("Policy.attention is 'off'")
    for node in chain.nodes:
        if node.kept:
            raise Refused(f"its {node.name} runs as written: {node.kept.value}")
        if node.name in options.overridden:
            raise Refused(f"Policy.ops names its {node.name}")
    for dot in (chain.first, chain.nodes[-1]):
        if asked := products.asked_precision(dot):
            raise Refused(asked.value)
        if not all(v.is_float32 for v in (*dot.inputs, *dot.outputs)):
            raise Refused("it is not float32 code")
    if products.contraction_size(chain.first) <= products.MAX_GEOMETRY_CONTRACTION:
        raise Refused("its heads have 4 features or fewer")
    if not all(graph.only_reader(v) for _, v in chain.steps):
        raise Refused(
            "its scores or weights are returned or read elsewhere. To train, write "
            "jax.grad(autocast(f)), not autocast(jax.grad(f))"
        )


def _match(chain: _Chain, softmax: Node, masks: Masks) -> tuple[Roles, Scores] | Refused | None:
    """`None` if the second product does not sum over the softmax's axis, so it is no attention."""
    factors, first, (second, weights) = Factors(), chain.first, chain.steps[-1]
    layout: Layout = tuple(map(factors.new, first.outputs[0].shape))
    features = tuple(
        factors.new(first.inputs[0].shape[a]) for a in products.contracting_axes(first)[0]
    )
    operands = [_operand_layout(first, i, layout, features) for i in (0, 1)]
    scores, refusal = Scores(), None
    columns: Axis | None = None
    for node, value in chain.steps[:-1]:
        if node is softmax:
            columns = factors.final(*(layout[a] for a in node.params["axes"]))
        elif (moved := factors.through(node, layout)) is not None:
            layout = moved
        elif node.outputs[0].shape != value.shape:
            return None
        elif node.name in _NO_EFFECT and node.outputs[0].is_float32:
            continue
        elif columns is not None:
            refusal = Refused(f"its weights pass through {node.name}, as under dropout")
        else:
            try:
                scores = scores.after(node, value, layout, masks)
            except Refused as error:
                refusal = refusal or error
    side = second.inputs.index(weights)
    summed, batch = (
        tuple(layout[a] for a in axes[side])
        for axes in (products.contracting_axes(second), products.batch_axes(second))
    )
    if not columns or set(factors.final(*summed)) != set(factors.final(columns)):
        return None
    value_features = tuple(
        factors.new(second.inputs[1 - side].shape[a]) for a in products.free_axes(second, 1 - side)
    )
    free = tuple(layout[a] for a in products.free_axes(second, side))
    result = batch + (free + value_features if side == 0 else value_features + free)
    values = _operand_layout(second, 1 - side, result, summed)
    keys = 0 if set(factors.final(columns)) <= set(factors.final(*operands[0])) else 1
    q, k, v = (factors.final(*x) for x in (operands[1 - keys], operands[keys], values))
    d, e, columns = factors.final(*features), factors.final(*value_features), factors.final(columns)
    if set(k) - set(d) != set(v) - set(e) or set(k) - set(q) != set(columns):
        return refusal or Refused("its keys and values are not batched alike")
    inputs = first.inputs[1 - keys], first.inputs[keys], second.inputs[1 - side]
    return refusal or (
        Roles(factors, inputs, q, k, v, factors.final(*result), columns, d, e),
        scores,
    )


def _operand_layout(dot: Node, operand: int, result: Layout, contracted: Sequence[Axis]) -> Layout:
    batch, free = products.batch_axes(dot)[operand], products.free_axes(dot, operand)
    start = len(batch) + (len(products.free_axes(dot, 0)) if operand else 0)
    axes = dict(zip(products.contracting_axes(dot)[operand], contracted, strict=True))
    axes.update(zip(batch, result, strict=False))
    axes.update(zip(free, result[start:], strict=False))
    return tuple(axes[a] for a in sorted(axes))
