"""How far quantized weights move a published language model's predictions, beside Qwix's formats.

Run it as `python -m benchmarks.accuracy --quantized`.
"""

import functools
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import qwix

import jmp_rewrite as amp
from benchmarks import pretrained

DEFAULT_MODELS = ("SmolLM2-135M", "gpt2")
TOKENS = 1024
# For each width, Qwix's types and their group sizes. With none, a channel has one scale.
QWIX_FORMATS = {8: [("int8", None)], 4: [("int4", 32), ("nf4", 64)]}


def is_quantized(x: Any) -> bool:
    return isinstance(x, amp.Quantized)


def through_qwix(qtype: str, group: int | None, ours: Any, w: jax.Array) -> jax.Array:
    """The same arrays along the same axes. Those that we hold in 8 bits get its int8."""
    if not is_quantized(ours):
        return w
    axis, (qtype, group) = ours.axis % w.ndim, (qtype, group) if ours.bits == 4 else ("int8", None)
    channels = [a for a in range(w.ndim) if a != axis]
    tiles = {axis: group} if group else {}
    return qwix.dequantize(qwix.quantize(w, qtype, channelwise_axes=channels, tiled_axes=tiles))


def measure(name: str) -> list[dict[str, Any]]:
    text = " ".join(topics[topic] for topic in sorted(topics))[: 8 * TOKENS]
    loaded = pretrained.load(name, [text])
    model, tokens = loaded.build(dtype=jnp.float32), loaded.batch["input_ids"][:, :TOKENS]
    predict = lambda params: jax.nn.log_softmax(model(tokens, params=params).logits)
    exact, half = jax.jit(predict), jax.jit(amp.autocast(predict, dtype="bfloat16"))
    expected = exact(loaded.params)

    def record(variant: str, bits: int, actual: jax.Array) -> dict[str, Any]:
        divergence = float((jnp.exp(expected) * (expected - actual)).sum(-1).mean())
        print(f"| {name} | {bits} | {variant} | {divergence:.4f} |", flush=True)
        return dict(model=name, bits=bits, variant=variant, divergence=divergence)

    records = [record("`autocast` alone", 16, half(loaded.params))]
    for bits, formats in QWIX_FORMATS.items():
        (ours,) = amp.quantize_inputs(predict, bits=bits)(loaded.params)
        records.append(record("ours", bits, half(ours)))
        for qtype, group in formats:
            convert = jax.jit(functools.partial(through_qwix, qtype, group))
            theirs = jax.tree.map(convert, ours, loaded.params, is_leaf=is_quantized)
            variant = f"Qwix's {qtype}" + f", groups of {group}" * bool(group)
            records.append(record(variant, bits, half(theirs)))
    return records


def run(names: Sequence[str]) -> tuple[list[dict[str, Any]], bool]:
    """It passes if ours is the best format of its width for each model."""
    print("| model | bits | format | KL from float32 |\n| --- | ---: | --- | ---: |")
    records = [record for name in names for record in measure(name)]
    best = {(r["model"], r["bits"]): r for r in sorted(records, key=lambda r: -r["divergence"])}
    return records, all(r["variant"] == "ours" for r in best.values() if r["bits"] in QWIX_FORMATS)
