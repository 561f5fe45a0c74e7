"""Gives each attention to a kernel or to blocks, or notes in its first product's site why not."""

import dataclasses
from collections.abc import Sequence

from jmp_rewrite._fuse import activations, attention, blocks, chains, kernel_call, precision
from jmp_rewrite._fuse.attention import NoAttention
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._fuse.options import Options
from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Graph, Node, spliced
from jmp_rewrite._ir.outcomes import Outcome, Pattern, Route, SoftmaxRole
from jmp_rewrite._kernels.attention.steps import Refused


class _ReadElsewhere(Refused):
    def __init__(self) -> None:
        super().__init__(
            "its scores or weights are returned or read elsewhere. To train, write "
            "jax.grad(autocast(f)), not autocast(jax.grad(f))"
        )


def fuse_attention(graph: Graph, options: Options, masks: Masks) -> Graph:
    replaced: dict[Node, list[Node]] = {}
    noted: dict[Node, list[Node]] = {}
    for softmax in chains.unexamined_softmaxes(graph):
        chain = chains.through(graph, softmax)
        if not chain or (softmax.name != "softmax" and not _is_taken_apart(chain, softmax)):
            continue
        try:
            if chain[-1] in replaced:
                raise Refused("its second product is another attention's too")
            replaced[chain[-1]] = _replacement(graph, chain, softmax, options, masks)
        except Refused as refusal:
            noted |= _as_written(chain, softmax, refusal, options)
    return spliced(graph, noted | replaced) if noted or replaced else graph


def _is_taken_apart(chain: Sequence[Node], softmax: Node) -> bool:
    """Whether it looks like an attention of which other code, such as its derivative, reads a part.

    Under `checkpoint`, the backward pass's product is the only second product that is left.
    """
    first, *_, second = chain
    is_read = softmax.name != "softmax" or second.computes_cotangents
    expands = all(v.size < first.outputs[0].size for v in first.inputs)
    return is_read and expands and not any(node.computes_cotangents for node in chain[:-1])


def _replacement(
    graph: Graph, chain: Sequence[Node], softmax: Node, options: Options, masks: Masks
) -> list[Node]:
    """The nodes that take the second product's place."""
    if _is_taken_apart(chain, softmax):
        _check(chain, softmax, options)
        raise _ReadElsewhere
    try:
        found = attention.match(graph, chain, softmax, masks, options.half)
    except Refused as refusal:
        is_batched = bool(products.batch_axes(chain[0])[0])
        raise refusal if is_batched else NoAttention(str(refusal)) from None
    _check(found.nodes, softmax, options)
    if _is_read_elsewhere(graph, found.nodes):
        raise _ReadElsewhere
    if options.attention == "blocks":
        return blocks.nodes_for(graph, found, options, masks, "")
    try:
        return precision.between_casts(kernel_call.node_for(found, options))
    except Refused as refusal:
        return blocks.nodes_for(graph, found, options, masks, str(refusal))


def _check(nodes: Sequence[Node], softmax: Node, options: Options) -> None:
    if options.attention == "off":
        raise Refused("Policy.attention is 'off'")
    for node in nodes:
        if node.kept:
            raise Refused(f"its {node.name} runs as written: {node.kept.value}")
        if node.name in options.overridden:
            raise Refused(f"Policy.ops names its {node.name}")
    for node in nodes[0], softmax, nodes[-1]:
        for v in (*node.inputs, *node.outputs):
            if not precision.may_fuse(v, options.half):
                fix = f". To fuse it, pass dtype='{v.dtype}'" * v.is_half
                raise Refused(f"it is {v.dtype} code, under a {options.half} policy{fix}")
        if node.is_product and (asked := precision.asked_of(node, options.half)):
            raise Refused(asked.value)
    if products.contraction_size(nodes[0]) <= products.MAX_GEOMETRY_CONTRACTION:
        raise Refused("its heads have 4 features or fewer")


def _is_read_elsewhere(graph: Graph, nodes: Sequence[Node]) -> bool:
    readers = (reader for node in nodes[:-1] for v in node.outputs for reader in graph.readers[v])
    weighs_itself = all(v.node in nodes for v in nodes[-1].inputs)
    return weighs_itself or not all(reader in nodes for reader in readers)


def _as_written(
    chain: Sequence[Node], softmax: Node, refusal: Refused, options: Options
) -> dict[Node, list[Node]]:
    """The nodes of a chain that stays, with the reason. Float32 scores are still held so."""
    first = chain[0]
    assert first.site is not None
    pattern = Pattern.SOFTMAX if isinstance(refusal, NoAttention) else Pattern.ATTENTION
    is_read = isinstance(refusal, _ReadElsewhere)
    outcome = Outcome(pattern, Route.AS_WRITTEN, str(refusal), is_read_elsewhere=is_read)
    noted = {first: [dataclasses.replace(first, site=first.site._replace(fusion=outcome))]}
    if softmax.name == "softmax":
        is_exact = pattern is Pattern.ATTENTION and options.attention != "off"
        # That role rounds the weights to the policy's half dtype.
        may_round = all(precision.may_fuse(v, options.half) for v in chain[-1].inputs if v.is_half)
        is_exact &= may_round and softmax.outputs[0].is_float32
        role = SoftmaxRole.ATTENTION if is_exact else SoftmaxRole.PLAIN
        noted[softmax] = [activations.with_role(softmax, role)]
    return noted
