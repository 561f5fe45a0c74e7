"""The wrappers' states. Their fields, dtypes and shapes are a checkpoint format.

docs/half-weights.md gives it in full. A tree of arrays here has the structure of the parameters,
with an `optax.MaskedNode` where a parameter needs nothing, so sharding rules carry over.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import optax

State = TypeVar("State")


class MasterWeightsState(NamedTuple):
    """The state of `with_master_weights`.

    Attributes:
      rounding_seed: A uint32 that counts updates. As `count`, it would make that name ambiguous
        to `optax.tree.get`.
      remainders: The int16 or int8 bits that each bfloat16 parameter lacks.
      inner_state: The state of the wrapped optimizer, for float32 weights.
    """

    rounding_seed: jax.Array
    remainders: optax.Params
    inner_state: optax.OptState


class EightBitState(NamedTuple):
    """The state of `with_8bit_state`.

    Attributes:
      rounding_seed: A uint32 that counts updates.
      inner_state: The state of the wrapped optimizer, with a `PackedMoment` for each moment.
    """

    rounding_seed: jax.Array
    inner_state: optax.OptState


class PackedMoment(NamedTuple):
    """One moment of all the parameters.

    Attributes:
      codes: int8 for a first moment and uint8 for a second. A leaf with no scales is held as it is.
      scales: A uint16 for each block. Their shape divides that of the codes, which gives the block.
    """

    codes: optax.Params
    scales: optax.Params


def find(kind: type[State], tree: Any) -> list[State]:
    """The outermost nodes of type `kind` in `tree`."""
    is_kind = lambda node: isinstance(node, kind)
    return list(filter(is_kind, jax.tree.leaves(tree, is_leaf=is_kind)))


def is_hole(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
