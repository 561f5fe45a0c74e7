"""A kernel's two passes, on lengths and batches that it takes."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jmp_rewrite._compat.attention import KernelArgs
from jmp_rewrite._kernels.attention.backends import Backend


def forward(backend: Backend, args: KernelArgs) -> list[Array]:
    """The result, and then the kernel's residuals."""
    parts = [backend.forward(part) for _, part in _calls(backend, args)]
    out, *residuals = map(jnp.concatenate, zip(*parts, strict=True))
    rows = args.q.shape[1]
    return [out[:, :rows], *(x[..., :rows] for x in residuals)]


def backward(
    backend: Backend, args: KernelArgs, saved: Sequence[Array], cotangent: Array
) -> KernelArgs:
    """The gradients, from what `forward` returned."""
    parts = []
    for examples, part in _calls(backend, args):
        rows, named = part.q.shape[1], zip(backend.residuals, saved[1:], strict=False)
        out, d_out = (_padded_to(x[examples], 1, rows) for x in (saved[0], cotangent))
        residuals = {name: _padded_to(x[examples], 2, rows) for name, x in named}
        parts.append(backend.backward(part, out, d_out, **residuals))
    *gradients, biases = zip(*parts, strict=True)
    given = args.q, args.k, args.v
    q, k, v = (jnp.concatenate(g)[:, : x.shape[1]] for g, x in zip(gradients, given, strict=True))
    # A kernel that takes a bias takes any batch and any length.
    return dataclasses.replace(args, q=q, k=k, v=v, mask=None, bias=biases[0], lengths=None)


def _calls(backend: Backend, args: KernelArgs) -> list[tuple[slice, KernelArgs]]:
    """After `vmap`, a device may have more examples than one call takes."""
    count = -(-len(args.q) // backend.most_examples(args))
    size = -(-len(args.q) // count)
    batches = (slice(start, start + size) for start in range(0, len(args.q), size))
    part = lambda examples: jax.tree.map(lambda x: x[examples] if len(x) > 1 else x, args)
    return [(examples, _padded(backend, part(examples))) for examples in batches]


def _padded(backend: Backend, args: KernelArgs) -> KernelArgs:
    """No real row sees the added keys, and each added row sees some key."""
    mask, lengths = args.mask, args.lengths
    rows, keys = (backend.padded_length(x.shape[1], args) for x in (args.q, args.k))
    if mask is not None:
        mask = _padded_to(mask, 3, keys, False)
        mask = _padded_to(mask, 2, rows, True) if mask.shape[2] > 1 else mask
    elif keys > args.k.shape[1] and lengths is None and not args.causal:
        lengths = jnp.full(len(args.k), args.k.shape[1], jnp.int32)
    q, k, v = (_padded_to(x, 1, n) for x, n in ((args.q, rows), (args.k, keys), (args.v, keys)))
    return dataclasses.replace(args, q=q, k=k, v=v, mask=mask, lengths=lengths)


def _padded_to(x: Array, axis: int, size: int, fill: int = 0) -> Array:
    widths = [(0, size - n if a == axis else 0) for a, n in enumerate(x.shape)]
    return x if x.shape[axis] == size else jnp.pad(x, widths, constant_values=fill)
