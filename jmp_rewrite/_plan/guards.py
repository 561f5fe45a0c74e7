"""The products that stay float32: they are sensitive, and a sliver of a model's FLOPs."""

from jmp_rewrite._ir import products
from jmp_rewrite._ir.graph import Node
from jmp_rewrite._ir.reasons import Reason
from jmp_rewrite._plan import term_rules
from jmp_rewrite._plan.causes import Cause, Demand, Need
from jmp_rewrite._plan.facts import Fact
from jmp_rewrite._plan.forms import LAYERS, Form
from jmp_rewrite._plan.terms import MATRICES, Term

_MAX_CHOICES = 512  # More are a vocabulary.
_MAX_HEAD_OUTPUTS = 4
_MAX_SMALL_MATRIX = 128  # A chunk of a linear attention. Muon's matrices are larger.


def by_operands(node: Node, form: Form, lhs: Fact, rhs: Fact, narrow: bool) -> Reason | None:
    """`narrow` says that half is float16."""
    if form is Form.MIX:
        return Reason.GEOMETRY if products.contracting_axes(node)[0] else Reason.OUTER_PRODUCT
    if form not in LAYERS:
        return Reason.INNER_PRODUCT
    if lhs.is_positions or rhs.is_positions:
        return Reason.POSITIONS
    if node.name == "conv_general_dilated" and products.channels(node) == (1, 1):
        return Reason.FILTER
    if narrow and any(fact.terms.are(Term.EXPONENTIAL) for fact in (lhs, rhs)):
        return Reason.UNSHIFTED
    if narrow and has_codes(node, lhs, rhs) and not products.can_return_float32(node):
        return Reason.UNSCALED
    if _is_in_an_iteration(node, lhs, rhs):
        return Reason.MATRIX_ITERATION
    for fact in (lhs, rhs):
        is_solved = fact.terms.kinds <= {Term.SOLVED, *MATRICES} or node.computes_cotangents
        if is_solved and fact.terms.has(Term.SOLVED):
            return Reason.SOLVED
    squares = form is Form.PRODUCT and lhs.original == rhs.original and lhs.is_activation
    is_power = squares or any(fact.terms.has(Term.POWER) for fact in (lhs, rhs))
    if is_power and node.name == "dot_general" and products.has_square_operands(node):
        return Reason.MATRIX_POWER if products.contraction_size(node) <= _MAX_SMALL_MATRIX else None
    return None


def has_codes(product: Node, lhs: Fact, rhs: Fact) -> bool:
    """Whether an operand is yet to be scaled, so that the result may be beyond float16."""
    pairs = zip(product.inputs, (lhs, rhs), strict=False)
    return any(term_rules.are_codes(v) or fact.terms.has(Term.INTEGER) for v, fact in pairs)


def _is_in_an_iteration(node: Node, lhs: Fact, rhs: Fact) -> bool:
    """As for an inverse or a root. Muon's makes a new Gram matrix at each step, which mends it."""
    if node.name != "dot_general" or not products.has_square_operands(node):
        return False
    found = lhs.terms, rhs.terms
    if any(t.has(Term.IDENTITY) and not t.are(Term.IDENTITY) for t in found):
        return True
    return all(t.has(*MATRICES) for t in found) and any(t.has(Term.POWER) for t in found)


def by_readers(
    node: Node, form: Form, moves_floats: bool, need: Need, only_products: bool
) -> Reason | None:
    if reason := need.why(Demand.OPERANDS):
        return reason
    if 0 < need.choices <= min(_MAX_CHOICES, products.contraction_size(node)):
        return Reason.ROUTER
    if form is Form.GRAM and Cause.AVERAGED in need.causes:
        return Reason.AVERAGED
    if node.computes_cotangents:
        return None
    if node.name == "conv_general_dilated" and Cause.RETURNED in need.causes:
        return Reason.HEAD if products.channels(node)[1] <= _MAX_HEAD_OUTPUTS else None
    if moves_floats and not only_products:
        is_embedding = products.contraction_size(node) > _MAX_CHOICES and starts_a_stream(need)
        return None if is_embedding else Reason.INDICATOR
    return None


def starts_a_stream(need: Need) -> bool:
    """Whether rounded rows of a table will do: layers dilute them, perhaps in a loop's state."""
    return Need(need.causes - {Cause.CARRIED, Cause.SCALED_DOWN}).demand <= Demand.ACCUMULATOR
