"""Why a dtype was chosen. Code compares the members; the sentences are only for reports."""

import enum
from typing import NamedTuple


class Reason(enum.Enum):
    # An op's class.
    PRODUCT = "a product"
    EXACT = "exact in any dtype: follows its operands"
    ARITHMETIC = "float32 arithmetic"
    NEEDS_RANGE = "needs float32's range or precision"
    KERNEL = "float32 arithmetic, in one kernel"
    FUSED = "in a fused attention"
    UNKNOWN_OP = "not in the op table: runs as traced"
    OWN_CAST = "the function's own cast"
    OWN_HALF = "half as it was written"
    CALL = "a nested call"
    BY_POLICY = "its class is set by Policy.ops"

    # What the user keeps as written.
    FULL_PRECISION = "inside full_precision()"
    INNER_AUTOCAST = "decided by an inner autocast"
    KEEP_FLOAT32 = "matches keep_float32"
    DENIED_CALL = "its call is denied by Policy.ops"
    NOT_ENTERED = "inside a call that runs as traced"
    OUTSIDE = "outside autocast"
    OFF = "autocast is off"

    # Products with float32 operands.
    NOT_FLOAT32 = "no float32 operand"
    ALREADY_HALF = "its operands are half already"
    OTHER_HALF = "its operands are half already, but not in the policy's dtype"
    MIXED_TYPES = "it mixes float32 with a type that half cannot hold"
    HIGHEST = "precision=HIGHEST was asked for"
    ALGORITHM = "a dot algorithm was asked for as its precision"
    OUTER_PRODUCT = "no contracting axes: nothing to gain"
    GEOMETRY = "it contracts 4 elements or fewer: nothing to gain"
    POSITIONS = "an operand is a table of positions"
    INNER_PRODUCT = "inner products, which no matrix unit speeds up: nothing to gain"
    FILTER = "a convolution from one channel to one: nothing to gain"
    HEAD = "a returned convolution with 4 outputs or fewer: little to gain"
    INDICATOR = "an operand is one-hot or boolean, so it only moves or adds up floats"
    MATRIX_POWER = "a power of a small matrix, in which errors compound"
    MATRIX_ITERATION = "a step of a matrix iteration, in which errors compound"
    UNSHIFTED = "an operand has an exp with no maximum subtracted, which float16 may not hold"
    UNSCALED = "an operand is integer codes, so float16 may not hold the result"
    FACTORED = "its result is a matrix that is factored, solved with or iterated on"
    SOLVED = "an operand comes from a factorization, a solve or a matrix iteration"
    AVERAGED = "a Gram matrix that is added to a running total"
    ANGLE = "its result is the angle of a sine or cosine"
    INDEX = "its result is converted to an integer"
    DOMAIN = "its result is the argument of a root or a logarithm"
    DIFFERENCE = "its result is in a difference of like terms, as in a distance or a variance"
    RECURRENCE = "it is part of a linear recurrence"
    ROUTER = "its result ranks a few choices, as a router's does"
    FEEDS_EXACT = "its result feeds a product that needs float32 operands"

    # Results that stay float32.
    RETURNED = "returns float32: the result is returned"
    CARRIED = "returns float32: the result reaches a loop's state"
    JOINS_STREAM = "returns float32: it joins a float32 stream"
    DILUTED = "returns float32: it is a term of a sum that is returned or read exactly"
    EXPONENT = "returns float32: the result is an exponent, as logits are"
    SCORES = "returns float32: the result is an attention's scores"
    COMPARED = "returns float32: the result is compared or ranked"
    DIVISOR = "returns float32: the result is a divisor"
    SCALED_DOWN = "returns float32: the result is scaled down later, and could overflow first"
    CODES = "returns float32: an operand is integer codes, so the result could overflow"
    GRADIENT_SUMMED = "a half operand is widened, so that its gradient is summed in float32"
    READ_EXACTLY = "returns float32: a reader is not known to tolerate rounding"

    # Under float8.
    FLOAT8 = "a large dense product, in float8"
    FORCE_FLOAT8 = "in float8: matches force_float8"
    KEEP_BFLOAT16 = "not float8: matches keep_bfloat16"
    NOT_DENSE = "not float8: it is attention, a convolution or batched"
    TOO_SMALL = "not float8: under 1,024 rows, or another size is under 2,048"
    OUTPUT_LAYER = "not float8: an output layer, as no other layer follows it"
    OWN_BACKWARD = "not float8: write jax.grad(autocast(f)), not autocast(jax.grad(f))"

    # Values that are stored in half.
    ONLY_PRODUCTS = "stored in half: only products read it"
    ONLY_SUMMED = "stored in half: only products read it, directly or through sums"
    INPUTS_WERE_HALF = "stored in half: its full-size inputs were"
    WIDENED_LATER = "stored in half: it is widened where it is read"
    EPILOGUE = "added in half, so that it can be part of the convolution's kernel"
    WEIGHTS = "stored in half: an attention's weights, as a flash kernel rounds them"
    SENT = "sent between devices in half"

    # Adapters, quantized weights and caches.
    ADAPTED = "its adapter is added in float32, before the sum is rounded"
    ADAPTER_SUM = "an adapter's sum, which is rounded once"
    ADAPTED_TOO_LATE = "rounded before its adapter is added: it cannot return float32"
    EXPANDED = "its weights are expanded from their codes here, and never saved"
    EXPANDED_EARLY = "weights are expanded before this call, which has its own rule or shardings"
    IN_PLACE = "a cache under scan, updated in place unless the call is differentiated"
    OLD_VALUE_READ = "a cache under scan, copied: its old value has another reader"
    NOT_IN_PLACE = "a cache under scan, copied: more than an update lies between input and output"

    # The backward pass.
    RECOMPUTED = "recomputed for the backward pass"
    COTANGENT = "a cotangent from half ones that would be written to memory: stored in half"


class Note(NamedTuple):
    """What the plan says about one op of the rewritten program."""

    reason: Reason
    detail: Reason | None = None
    added: bool = False  # A cast or a barrier that the user did not write.
    operand: int | None = None  # Which one such a cast makes. Otherwise it stores a result.
    denied: bool = False  # The policy keeps the op's results and cotangents in float32.

    def __str__(self) -> str:
        return "; ".join(reason.value for reason in (self.reason, self.detail) if reason)
