"""`Quantized`, and the checks that one passes before it is read."""

import dataclasses
import functools
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jmp_rewrite._primitives import without_derivative
from jmp_rewrite._quantized.codes import CODE_DTYPES, SCALE_DTYPE, dequantize_p


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["codes", "scales"],
    meta_fields=["bits", "axis", "length"],
)
@dataclasses.dataclass(frozen=True, repr=False)
class Quantized:
    """An array in 8 or 4 bits, as `quantize_inputs` makes it. Its layout is a checkpoint format.

    A function under `autocast` takes it in the array's place, and sees float32. Each element is its
    code's level times its group's scale. Both leaves have the array's rank, so `scan` and `vmap`
    can slice a stack of layers.

    Attributes:
        codes: With 8 bits, int8 levels. With 4, uint8: two codes along `axis`, the first in the low
            half. A code `n` has the level `c * (100 + c * c)`, where `c = n - 8`.
        scales: bfloat16. Along `axis` there is one for each of some equal groups of codes. Along
            any other axis there is one for each index, or one for all.
        bits: 8 or 4.
        axis: The axis of the groups, counted from the end.
        length: The array's size along `axis`. Codes beyond it fill the last group.
    """

    codes: jax.Array
    scales: jax.Array
    bits: int
    axis: int
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array that it stands for."""
        shape = list(self.codes.shape)
        shape[self.axis] = self.length
        return tuple(shape)

    @property
    def ndim(self) -> int:
        return len(self.codes.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> jnp.dtype:
        """The one that a function sees."""
        return jnp.dtype("float32")

    @property
    def nbytes(self) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in (self.codes, self.scales))

    def __repr__(self) -> str:
        if not hasattr(self.codes, "shape"):  # A tree of shardings or labels.
            return f"Quantized(codes={self.codes!r}, scales={self.scales!r})"
        return f"Quantized({self.bits} bits, shape={self.shape})"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} is used as an array. Pass it as an argument of a function under autocast, "
            "and not through a closure, or call dequantize on it."
        )

    __jax_array__ = __array__ = __matmul__ = __rmatmul__ = __getitem__ = astype = _refuse


def is_quantized(x: Any) -> bool:
    return isinstance(x, Quantized)


def dequantize(tree: Any) -> Any:
    """The tree with a float32 array for each `Quantized`, as a function under `autocast` sees it.

    All of them are then in memory at once. For a large model, call it on one array at a time.
    """

    def visit(path: jax.tree_util.KeyPath, x: Any) -> Any:
        if not is_quantized(x):
            return x
        x = checked(x, f"tree{jax.tree_util.keystr(path)}")
        is_a_shape = isinstance(x.codes, jax.ShapeDtypeStruct)
        return jax.eval_shape(expanded, x) if is_a_shape else expanded(x)

    return jax.tree.map_with_path(visit, tree, is_leaf=is_quantized)


def expanded(x: Quantized) -> jax.Array:
    return dequantize_p.bind(x.codes, x.scales, axis=x.axis, length=x.length)


def checked(x: Quantized, name: str) -> Quantized:
    """The same array, which now raises if it is differentiated."""
    wanted = CODE_DTYPES[x.bits]
    if x.codes.dtype != wanted or x.scales.dtype not in (SCALE_DTYPE, jnp.float32):
        raise TypeError(
            f"{name} is a Quantized with {x.codes.dtype} codes and {x.scales.dtype} scales, which "
            f"should be {wanted} and {SCALE_DTYPE}. Something has cast them. Restore a checkpoint "
            "into what quantize_inputs returns for shapes, and leave a Quantized out of any cast "
            "of the parameters."
        )
    if not _has_its_layout(x):
        raise ValueError(
            f"{name} is a Quantized whose codes {x.codes.shape} and scales {x.scales.shape} do not "
            f"make an array with {x.length} elements along axis {x.axis}. Slice, map or transpose "
            "it inside autocast, or before it is quantized."
        )
    if not isinstance(x.scales, jax.core.Tracer):
        return x
    refuse = without_derivative(
        f"{name} is a Quantized, which has no gradient. Differentiate only the other arguments, "
        "such as adapters. To train this array, name it in quantize_inputs(keep=...)."
    )
    return dataclasses.replace(x, scales=refuse(x.scales))


def _has_its_layout(x: Quantized) -> bool:
    codes, scales = list(x.codes.shape), list(x.scales.shape)
    if len(codes) != len(scales) or len(codes) < -x.axis:
        return False
    count, groups = codes.pop(x.axis) * 8 // x.bits, scales.pop(x.axis)
    are_alike = all(m in (1, n) for n, m in zip(codes, scales, strict=True))
    return are_alike and count % groups == 0 and 0 <= count - x.length < 2 * groups
