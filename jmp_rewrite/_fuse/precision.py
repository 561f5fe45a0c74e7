"""Which dtypes, and which conversions, a match may look through. Any other ends it."""

from jmp_rewrite._ir.graph import Node, Value

_IDENTITIES = ("convert_element_type", "copy", "name", "sharding_constraint")


def may_fuse(value: Value) -> bool:
    """Whether a softmax, a kernel, blocks or tiles may choose how this value is rounded."""
    return value.is_float32


def is_identity(node: Node) -> bool:
    """Whether a match may take the node's result for its operand."""
    return node.name in _IDENTITIES and may_fuse(node.outputs[0])
