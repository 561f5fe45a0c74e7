"""One record for each primitive. To add an op, add its name to a line at the end of this file.

A primitive with no record runs at its traced dtypes and gets unrounded operands: random bits,
callbacks, refs, FFI calls, Pallas kernels, and whatever JAX adds next.
"""

import dataclasses
import enum
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


class OpClass(enum.StrEnum):
    ALLOW = "allow"  # Half operands, forward and backward.
    CLEAR = "clear"  # Exact in any dtype: follows its operands.
    INFER = "infer"  # Float32 arithmetic; may be stored in half if its full-size inputs were.
    DENY = "deny"  # Computed and kept in float32 until an allow op reads it.


class Family(enum.Enum):
    """What an op does to its operands' rounding errors."""

    PRODUCT = enum.auto()
    MOVE = enum.auto()  # Its result is made of its operands' own elements.
    CLIP = enum.auto()  # It picks elements by their size, or drops their sign.
    ADD = enum.auto()
    SCALE = enum.auto()  # Multiplication, division and negation.
    SUM = enum.auto()  # Along axes or across devices.
    POWER = enum.auto()
    ROOT = enum.auto()  # Undefined below zero, and part of every norm.
    LOG = enum.auto()  # Steep at the edge of its domain.
    EXP = enum.auto()
    SQUASH = enum.auto()  # It saturates, so that small differences from a constant matter.
    NORMALIZE = enum.auto()
    PERIODIC = enum.auto()
    ROUND = enum.auto()
    COMPARE = enum.auto()
    RANK = enum.auto()
    FOURIER = enum.auto()
    FACTOR = enum.auto()  # It magnifies errors by its first operand's condition number.
    OTHER = enum.auto()


class Cost(enum.IntEnum):
    """How XLA compiles an op."""

    VIEW = enum.auto()  # To nothing.
    CHEAP = enum.auto()  # Into each of its readers' kernels.
    FUSED = enum.auto()  # Into a reader's kernel. With several readers, it may be stored.
    REDUCTION = enum.auto()  # Into a kernel that also computes its operands.
    OWN_KERNEL = enum.auto()  # Likewise, but too costly or not safe to run twice.
    LIBRARY = enum.auto()  # To a call that reads its operands from memory.


@dataclasses.dataclass(frozen=True)
class Op:
    op_class: OpClass | None = None  # None runs as traced.
    family: Family = Family.OTHER
    cost: Cost = Cost.OWN_KERNEL
    elementwise: bool = False  # Operands have the result's axes, or broadcast along some.
    stores_operands: bool = False  # They reach memory or the network, so half saves traffic.
    repeats_elements: bool = False  # Its gradient is a sum, which is done in float32.
    collective: bool = False
    updates_in_place: bool = False  # The result is the first operand, with a part replaced.
    takes_half: bool = False  # A kernel that widens half operands, and writes `out_dtype`.
    half_operands: int = 0  # A fused run of products: this many operands are half, and its result.
    fold: Callable[..., Any] | None = None  # Its result for constant scalars.


UNKNOWN = Op()
OPS: dict[str, Op] = {}


def record_of(name: str, params: Mapping[str, Any]) -> Op:
    applied = params.get("update_jaxpr") if name == "scatter" else None
    return UNKNOWN if applied is not None and applied.eqns else OPS.get(name, UNKNOWN)


def _declare(names: str, op_class: OpClass | None, family: Family, cost: Cost, **more: Any) -> None:
    OPS.update(dict.fromkeys(names.split(), Op(op_class, family, cost, **more)))


def _moves(names: str, cost: Cost, **more: Any) -> None:
    _declare(names, OpClass.CLEAR, Family.MOVE, cost, **more)


def _each(names: str, op_class: OpClass | None, family: Family, cost: Cost = Cost.FUSED) -> None:
    _declare(names, op_class, family, cost, elementwise=True)


def _folds(**functions: Callable[..., Any]) -> None:
    OPS.update({name: dataclasses.replace(OPS[name], fold=f) for name, f in functions.items()})


_CLEAR, _INFER, _DENY = OpClass.CLEAR, OpClass.INFER, OpClass.DENY

_declare("dot_general ragged_dot_general", OpClass.ALLOW, Family.PRODUCT, Cost.LIBRARY)
_declare("conv_general_dilated", OpClass.ALLOW, Family.PRODUCT, Cost.LIBRARY)

_moves("reshape squeeze", Cost.VIEW)
_moves("stop_gradient", Cost.VIEW, elementwise=True)
_moves("convert_element_type copy select_n", Cost.CHEAP, elementwise=True)
_moves("transpose rev slice dynamic_slice split unstack pad", Cost.CHEAP)
_moves("broadcast_in_dim", Cost.CHEAP, repeats_elements=True)
_moves("tile", Cost.FUSED, repeats_elements=True)
_moves("pvary", Cost.REDUCTION, repeats_elements=True, elementwise=True)
_moves("gather", Cost.OWN_KERNEL, repeats_elements=True)
_moves("device_put reshard sharding_constraint layout_constraint row_major", Cost.OWN_KERNEL)
_moves("concatenate", Cost.FUSED, stores_operands=True)
_moves("stack optimization_barrier", Cost.OWN_KERNEL, stores_operands=True)
_moves("name", Cost.OWN_KERNEL, stores_operands=True, elementwise=True)
_moves("dynamic_update_slice scatter", Cost.OWN_KERNEL, stores_operands=True, updates_in_place=True)
_moves("ppermute all_to_all", Cost.OWN_KERNEL, stores_operands=True, collective=True)
_moves("all_gather all_gather_invariant", Cost.OWN_KERNEL, stores_operands=True, collective=True)

_each("max min clamp relu", _CLEAR, Family.CLIP, Cost.CHEAP)
_each("abs", _INFER, Family.CLIP, Cost.CHEAP)
_declare("reduce_max reduce_min", _CLEAR, Family.CLIP, Cost.REDUCTION)
_declare("cummax cummin", _CLEAR, Family.CLIP, Cost.OWN_KERNEL)
_declare(
    "reduce_window_max reduce_window_min",
    _CLEAR,
    Family.CLIP,
    Cost.OWN_KERNEL,
    stores_operands=True,
)

_each("add add_any sub", _INFER, Family.ADD, Cost.CHEAP)
_each("mul neg", _INFER, Family.SCALE, Cost.CHEAP)
_each("div", _INFER, Family.SCALE)
_each("complex real imag", None, Family.SCALE)
_each("square integer_pow", _DENY, Family.POWER, Cost.CHEAP)
_each("sqrt", _INFER, Family.ROOT)
_each("rsqrt pow", _DENY, Family.ROOT)
_each("asin acos", _INFER, Family.LOG)
_each("log log2 acosh atanh erf_inv lgamma digamma", _DENY, Family.LOG)
_each("log1p log2p1", _DENY, Family.ROOT)
_each("exp exp2", _DENY, Family.EXP)
_each("expm1 exp2m1", _DENY, Family.SQUASH)
_each("tanh logistic erf erfc atan asinh cbrt sign", _INFER, Family.SQUASH)
_each("sin cos tan sinpi cospi tanpi", _INFER, Family.PERIODIC)
_each("floor ceil round rem", _INFER, Family.ROUND)
_each("eq ne lt le gt ge is_finite relu_mask", _INFER, Family.COMPARE, Cost.CHEAP)
_each("fma fmuladd one_minus_square atan2", _INFER, Family.OTHER)
_each("sinh cosh polygamma igamma igammac zeta", _DENY, Family.OTHER)
_each("and or not xor saturating_cast reduce_precision", None, Family.OTHER)
_each("shift_left shift_right_logical shift_right_arithmetic", None, Family.OTHER)
_declare("iota bitcast_convert_type zeros_with_derivative", None, Family.OTHER, Cost.FUSED)

_declare("reduce_sum", _DENY, Family.SUM, Cost.REDUCTION)
_declare("reduce_window_sum cumsum scatter-add scatter-sub", _DENY, Family.SUM, Cost.OWN_KERNEL)
_declare("select_and_scatter_add", _DENY, Family.SUM, Cost.OWN_KERNEL)
_declare("psum psum_invariant reduce_scatter", _DENY, Family.SUM, Cost.OWN_KERNEL, collective=True)
_declare("reduce_prod cumprod cumlogsumexp scatter-mul", _DENY, Family.OTHER, Cost.OWN_KERNEL)
_declare("argmax argmin sort top_k approx_top_k", _INFER, Family.RANK, Cost.OWN_KERNEL)
_declare("fft", None, Family.FOURIER, Cost.OWN_KERNEL)
_declare("cholesky lu qr svd eig eigh schur triangular_solve", None, Family.FACTOR, Cost.OWN_KERNEL)
_declare("select_and_gather_add", None, Family.OTHER, Cost.LIBRARY)

# Nodes that stand for several primitives. A policy names those.
OWN_OPS = frozenset(["dequantize", "relu", "relu_mask", "scale", "softmax", "attention"])
_each("scale", _INFER, Family.SCALE, Cost.CHEAP)
_declare("softmax", _DENY, Family.NORMALIZE, Cost.REDUCTION)
_declare(
    "l2_normalize l2_normalize_backward", _INFER, Family.NORMALIZE, Cost.LIBRARY, takes_half=True
)
_declare("attention", OpClass.ALLOW, Family.OTHER, Cost.LIBRARY, half_operands=3)
_declare("attention_forward attention_tangent attention_backward", None, Family.OTHER, Cost.LIBRARY)
_declare("dequantize", _INFER, Family.OTHER, Cost.FUSED)
_declare("half_product", None, Family.PRODUCT, Cost.LIBRARY)

_folds(add=operator.add, sub=operator.sub, mul=operator.mul, div=np.divide, neg=operator.neg)
_folds(sqrt=np.sqrt, rsqrt=lambda x: 1 / np.sqrt(x), pow=np.power)
_folds(**dict.fromkeys(["convert_element_type", "broadcast_in_dim", "pvary"], operator.pos))
_folds(**dict.fromkeys(["reshape", "squeeze", "transpose", "stop_gradient", "copy"], operator.pos))
_folds(slice=operator.pos, dynamic_slice=lambda x, *_: x)
