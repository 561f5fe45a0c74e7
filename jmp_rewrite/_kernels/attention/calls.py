"""A kernel's two passes, apart, on lengths and batches that it takes.

Libraries offer a function with a custom derivative. Its backward pass is reached by tracing the
forward pass again, and putting the saved values in its pullback, which leaves it dead code.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmp_rewrite._kernels.attention.backends import Backend, Problem


class _Linearized(NamedTuple):
    out: Any
    leaves: list[Any]  # Of the pullback.
    tree: Any
    made: list[int]  # The leaves that the kernel made: its result, then its statistics.


def forward(backend: Backend, problem: Problem) -> list[Any]:
    """The result, and two arrays of statistics, `[batch, heads, rows]`."""
    parts = []
    for examples in _batches(backend, problem):
        found = _linearized(backend, _padded(backend, _of_examples(problem, examples)))
        unused = jnp.zeros_like(found.out[..., 0].mT, jnp.float32)
        parts.append([found.out, *(found.leaves[i] for i in found.made[1:]), unused, unused][:3])
    out, *statistics = map(jnp.concatenate, zip(*parts, strict=True))
    rows = problem.q.shape[1]
    return [out[:, :rows].astype(problem.q.dtype), *(x[..., :rows] for x in statistics)]


def backward(backend: Backend, problem: Problem, saved: Sequence[Any], cotangent: Any) -> Problem:
    """The gradients, from what `forward` returned."""
    parts = []
    for examples in _batches(backend, problem):
        found = _linearized(backend, _padded(backend, _of_examples(problem, examples)))
        for i, x in zip(found.made, saved, strict=False):
            found.leaves[i] = _padded_like(x[examples], found.leaves[i])
        pull_back = found.tree.unflatten(found.leaves)
        parts.append(pull_back(_padded_like(cotangent[examples], found.out)))
    *gradients, biases = zip(*parts, strict=True)
    given = problem.q, problem.k, problem.v
    q, k, v = (jnp.concatenate(g)[:, : x.shape[1]] for g, x in zip(gradients, given, strict=True))
    # A kernel that takes a bias takes any batch and any length.
    return dataclasses.replace(problem, q=q, k=k, v=v, mask=None, bias=biases[0], lengths=None)


def _linearized(backend: Backend, problem: Problem) -> _Linearized:
    def run(q: Any, k: Any, v: Any, bias: Any) -> Any:
        return backend.run(dataclasses.replace(problem, q=q, k=k, v=v, bias=bias))

    out, pull_back = jax.vjp(run, problem.q, problem.k, problem.v, problem.bias)
    leaves, tree = jax.tree.flatten(pull_back)
    if not backend.statistics:
        return _Linearized(out, leaves, tree, [])
    batch, rows, heads, _ = out.shape
    given = {id(x) for x in jax.tree.leaves(problem)}
    made = {i: x for i, x in enumerate(leaves) if id(x) not in given}
    results = [i for i, x in made.items() if x is out] or [
        i for i, x in made.items() if (x.shape, x.dtype) == (out.shape, out.dtype)
    ]
    statistics = [
        i for i, x in made.items() if (x.shape, x.dtype) == ((batch, heads, rows), jnp.float32)
    ]
    if (len(results), len(statistics)) != (1, backend.statistics):
        raise NotImplementedError("this version saves unknown values for its backward pass")
    return _Linearized(out, leaves, tree, results + statistics)


def _batches(backend: Backend, problem: Problem) -> list[slice]:
    """After `vmap`, a device may have more examples than one call takes."""
    count = -(-len(problem.q) // backend.most_examples(problem))
    size = -(-len(problem.q) // count)
    return [slice(start, start + size) for start in range(0, len(problem.q), size)]


def _of_examples(problem: Problem, examples: slice) -> Problem:
    return jax.tree.map(lambda x: x[examples] if len(x) > 1 else x, problem)


def _padded(backend: Backend, problem: Problem) -> Problem:
    """No real row sees the added keys, and each added row sees some key."""
    old_keys, mask, lengths = problem.k.shape[1], problem.mask, problem.lengths
    rows, keys = (backend.padded_length(x.shape[1], problem) for x in (problem.q, problem.k))
    if mask is not None:
        mask = _padded_to(mask, 3, keys, False)
        mask = _padded_to(mask, 2, rows, True) if mask.shape[2] > 1 else mask
    elif keys > old_keys and lengths is None and not problem.causal:
        lengths = jnp.full(len(problem.k), old_keys, jnp.int32)
    q, k, v = (
        _padded_to(problem.q, 1, rows),
        *(_padded_to(x, 1, keys) for x in (problem.k, problem.v)),
    )
    return dataclasses.replace(problem, q=q, k=k, v=v, mask=mask, lengths=lengths)


def _padded_to(x: Any, axis: int, size: int, fill: Any = 0) -> Any:
    widths = [(0, size - n if a == axis else 0) for a, n in enumerate(x.shape)]
    return x if x.shape[axis] == size else jnp.pad(x, widths, constant_values=fill)


def _padded_like(x: Any, other: Any) -> Any:
    for axis, size in enumerate(other.shape):
        x = _padded_to(x, axis, size)
    return x.astype(other.dtype)
