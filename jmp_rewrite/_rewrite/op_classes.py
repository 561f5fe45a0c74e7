"""How each primitive is treated. To add an op, add its name here.

A primitive that is not listed runs at its traced dtypes: linear algebra, FFT, random bits,
callbacks, refs, FFI calls, Pallas kernels, and whatever JAX adds next.
"""

import enum


class OpClass(enum.StrEnum):
    ALLOW = "allow"  # Half operands, forward and backward.
    CLEAR = "clear"  # Exact in any dtype: follows its operands.
    INFER = "infer"  # Float32 arithmetic; may be stored in half if its full-size inputs were.
    DENY = "deny"  # Computed and kept in float32 until an allow op reads it.


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = _names("dot_general conv_general_dilated ragged_dot_general")

# Clear ops that only move elements, one place each.
LAYOUT = _names("""
    reshape squeeze transpose rev slice dynamic_slice split unstack pad copy stop_gradient
    convert_element_type device_put reshard sharding_constraint layout_constraint
""")
# Clear ops that pick between elements.
SELECTIONS = _names("select_n max min clamp reduce_max reduce_min cummax cummin")
# Clear ops whose operands reach memory or the network, so that half saves traffic.
UNFUSED = _names("""
    concatenate stack dynamic_update_slice scatter reduce_window_max reduce_window_min name
    optimization_barrier ppermute all_to_all
""")
# Clear ops that may read an element twice. Their gradient is a sum, which is done in float32.
REPEATING = _names("broadcast_in_dim gather tile pvary all_gather all_gather_invariant")
# Clear ops in which a rounded key would move other operands' elements.
SORTS = _names("sort top_k approx_top_k")

# Infer ops that are kernels of their own: they read half operands, and write `out_dtype`.
KERNELS = _names("l2_normalize l2_normalize_backward")

SUMS = _names("add add_any sub")
ARITHMETIC = SUMS | _names("mul div neg")
PERIODIC = _names("sin cos tan sinpi cospi tanpi")

_ELEMENTWISE = _names("""
    abs sign floor ceil round rem fma fmuladd sqrt cbrt tanh logistic erf erfc
    one_minus_square asin acos atan atan2 asinh eq ne lt le gt ge is_finite argmax argmin
""")
_EXPONENTIAL = _names("""
    exp exp2 expm1 log log2 log1p pow integer_pow square rsqrt sinh cosh acosh atanh erf_inv
    exp2m1 log2p1 lgamma digamma polygamma igamma igammac zeta
""")
_ACCUMULATING = _names("""
    reduce_sum reduce_prod reduce_window_sum cumsum cumprod cumlogsumexp select_and_scatter_add
    scatter-add scatter-sub scatter-mul psum psum_invariant reduce_scatter
""")

# What the choice of residuals assumes of XLA: these ops merge into their readers' kernels,
FUSIBLE = (
    (LAYOUT | ARITHMETIC | PERIODIC | _ELEMENTWISE | _EXPONENTIAL)
    - _names("device_put reshard sharding_constraint layout_constraint argmax argmin")
) | _names(
    "select_n max min clamp broadcast_in_dim tile iota and or not concatenate saturating_cast"
)
# these are so cheap that it repeats them in each reader,
CHEAP = (LAYOUT | SUMS) | _names("""
    mul neg square integer_pow abs select_n max min clamp eq ne lt le gt ge broadcast_in_dim
""")
# and these read their operands from memory.
UNFUSED_READERS = PRODUCTS | KERNELS | _names("select_and_gather_add")
# Nothing else is ever computed twice.
RECOMPUTABLE = FUSIBLE | _names("reduce_sum reduce_max reduce_min pvary")

OP_CLASSES: dict[str, OpClass] = {
    **dict.fromkeys(PRODUCTS, OpClass.ALLOW),
    **dict.fromkeys(LAYOUT | SELECTIONS | UNFUSED | REPEATING | SORTS, OpClass.CLEAR),
    **dict.fromkeys(ARITHMETIC | PERIODIC | KERNELS | _ELEMENTWISE, OpClass.INFER),
    **dict.fromkeys(_EXPONENTIAL | _ACCUMULATING, OpClass.DENY),
}
