"""Gives each attention to a kernel or to blocks, or notes in its first product's site why not."""

from typing import Any

from jmp_rewrite._fuse import blocks, chains, kernel_call, matching, sharing
from jmp_rewrite._fuse.blocks import Blocks
from jmp_rewrite._fuse.chains import Chain
from jmp_rewrite._fuse.kernel_call import KernelCall
from jmp_rewrite._fuse.masks import Masks
from jmp_rewrite._fuse.matching import NoAttention
from jmp_rewrite._fuse.options import Options
from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Builder, Graph, Node, Value, pruned
from jmp_rewrite._ir.outcomes import Outcome, Pattern, Route, SoftmaxRole
from jmp_rewrite._kernels.attention.steps import Refused


def fuse_attention(graph: Graph, options: Options, masks: Masks) -> Graph:
    replaced: dict[Node, KernelCall | Blocks] = {}
    changed: dict[Node, dict[str, Any]] = {}
    shared = sharing.Shared()
    for softmax in chains.unclaimed_softmaxes(graph):
        if not (chain := chains.through(graph, softmax)):
            continue
        try:
            if chain.second in replaced:
                raise Refused("its second product is another attention's too")
            replaced[chain.second] = _replacement(graph, chain, options, masks, shared)
        except Refused as refusal:
            changed |= _as_written(chain, refusal, options)
    if not replaced and not changed:
        return graph
    builder = Builder()
    new: dict[Value, Value] = {}
    for node in graph.nodes:
        if found := replaced.get(node):
            results = found.add_to(builder, [new.get(v, v) for v in found.operands])
        else:
            operands = [new.get(v, v) for v in node.inputs]
            results = builder.copy(node, operands, **changed.get(node, {}))
        new.update(zip(node.outputs, results, strict=True))
    return pruned(Graph(graph.inputs, builder.nodes, [new.get(v, v) for v in graph.outputs]))


def _replacement(
    graph: Graph, chain: Chain, options: Options, masks: Masks, shared: sharing.Shared
) -> KernelCall | Blocks:
    try:
        match = matching.match(chain, masks)
    except Refused as refusal:
        is_batched = bool(products.batch_axes(chain.first)[0])
        raise refusal if is_batched else NoAttention(str(refusal)) from None
    _check(graph, chain, options)
    if options.attention == "blocks":
        return blocks.choose(graph, match, options, masks, shared, "")
    try:
        return kernel_call.choose(match, options)
    except Refused as refusal:
        return blocks.choose(graph, match, options, masks, shared, str(refusal))


def _check(graph: Graph, chain: Chain, options: Options) -> None:
    if options.attention == "off":
        raise Refused("Policy.attention is 'off'")
    for node in chain.nodes:
        if node.kept:
            raise Refused(f"its {node.name} runs as written: {node.kept.value}")
        if node.name in options.overridden:
            raise Refused(f"Policy.ops names its {node.name}")
    for dot in (chain.first, chain.second):
        if asked := products.asked_precision(dot):
            raise Refused(asked.value)
        if not all(v.is_float32 for v in (*dot.inputs, *dot.outputs)):
            raise Refused("it is not float32 code")
    if products.contraction_size(chain.first) <= products.MAX_GEOMETRY_CONTRACTION:
        raise Refused("its heads have 4 features or fewer")
    if chain.is_read_elsewhere(graph):
        raise Refused(
            "its scores or weights are returned or read elsewhere. To train, write "
            "jax.grad(autocast(f)), not autocast(jax.grad(f))"
        )


def _as_written(chain: Chain, refusal: Refused, options: Options) -> dict[Node, dict[str, Any]]:
    """The changes to the nodes of a chain that stays. Its scores are still held in float32."""
    first, softmax = chain.first, chain.softmax
    assert first.site is not None
    pattern = Pattern.SOFTMAX if isinstance(refusal, NoAttention) else Pattern.ATTENTION
    is_exact = pattern is Pattern.ATTENTION and options.attention != "off"
    role = SoftmaxRole.ATTENTION if is_exact else SoftmaxRole.PLAIN
    outcome = Outcome(pattern, Route.AS_WRITTEN, str(refusal))
    return {
        first: dict(site=first.site._replace(fusion=outcome)),
        softmax: dict(params={**softmax.params, "role": role}),
    }
