"""Time on a device, from bytes moved and FLOPs, and the sizes from which a rewrite saves some.

Sizes that decide how values are rounded are worked out for an H100 on every device, so that a
model's results do not depend on where it was planned.
"""

import math

from jmp_rewrite._devices import GPUS, Gpu
from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import HALF_BYTES, Node, size_of

REFERENCE = GPUS["H100"]
_SHARE_OF_PEAK_FLOPS = 2 / 3  # What a large matmul reaches.
_QUANTIZING_BYTES = 5  # A half element is read for its scale, read again, and written as one byte.
_FEWEST_QUERIES = 16  # With fewer, as in decoding, the scores are smaller than the keys.


def seconds(node: Node, moved_bytes: int, gpu: Gpu) -> float:
    """Of one kernel. Its traffic is added to its arithmetic, so that neither is ever free."""
    flops = flops_of(node)
    half_flops = flops and flops * _operand_bytes(node) / 2
    return seconds_to_move(moved_bytes + half_flops / _flops_per_byte(gpu), gpu)


def seconds_to_move(moved_bytes: float, gpu: Gpu) -> float:
    return moved_bytes / (gpu.terabytes_per_second * 1e12)


def flops_of(node: Node) -> int:
    """Of a product, or of a kernel that stands for some."""
    if node.name in ("attention_forward", "attention_tangent", "attention_backward"):
        queries, keys = node.inputs[:2]  # Their lengths follow the same batch axes.
        return 4 * queries.size * size_of((keys.shape[len(queries.shape) - 4],))
    if node.name == "half_product":  # A matmul, whose arrays each have two of its three sizes.
        return 2 * math.isqrt(math.prod(v.size for v in (*node.inputs[:2], *node.outputs)))
    return products.flops(node) if node.is_product else 0


def block_rows() -> int:
    """The fewest rows with which a product multiplies for longer than it reads its other side."""
    return _break_even(bytes_per_element=1)


def float8_pays(rows: int, summed: int, columns: int) -> bool:
    """Whether halving a layer's arithmetic saves more than quantizing its operands takes.

    A weight is quantized once for all rows. Activations and cotangents are quantized twice: along
    the features, and along the rows for the weight's gradient.
    """
    fewest_rows, narrowest = (_break_even(times * _QUANTIZING_BYTES) for times in (1, 2))
    return rows >= fewest_rows and min(summed, columns) >= narrowest


def kernel_pays(queries: int, groups: int, features: int, reads_a_mask: bool) -> bool:
    """Whether an attention kernel moves less than the scores that it keeps out of memory.

    `groups` heads of queries share each head of keys. A mask costs one more pass over the keys.
    """
    return queries >= _FEWEST_QUERIES and (not reads_a_mask or queries * groups >= features // 2)


def has_few_rows(rows: int) -> bool:
    """Whether reading byte codes for each row moves less than writing them out in half once."""
    return rows < 1 + 2 * HALF_BYTES


def joining_pays(operand_bytes: int, result_bytes: int) -> bool:
    """Whether copying a product's operands moves less than adding an adapter to it afterwards.

    That doubles the product's result, and adds one as large for the adapter.
    """
    return operand_bytes < 2 * result_bytes


def _flops_per_byte(gpu: Gpu) -> float:
    """What it multiplies in half precision while it moves one byte."""
    return _SHARE_OF_PEAK_FLOPS * gpu.teraflops / gpu.terabytes_per_second


def _operand_bytes(product: Node) -> int:
    """A matrix unit's rate halves each time that the operands' width doubles."""
    if getattr(product.params.get("product"), "quantized", ()):
        return 1
    return max(v.dtype.itemsize for v in product.inputs[:2])


def _break_even(bytes_per_element: int) -> int:
    """The power of two from which so many FLOPs take longer than moving these bytes."""
    return 2 ** math.ceil(math.log2(bytes_per_element * _flops_per_byte(REFERENCE)))
