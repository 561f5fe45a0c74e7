"""What is known of a value from how it was made."""

import enum
from collections.abc import Callable, Hashable
from typing import NamedTuple

from jmp_rewrite._plan import terms
from jmp_rewrite._plan.differences import Provenance
from jmp_rewrite._plan.terms import Terms


class Origin(enum.IntEnum):
    """What a value is made from. Mixing two gives the later one."""

    EXACT = enum.auto()  # A constant that half holds exactly.
    IN_RANGE = enum.auto()  # A constant that half holds after rounding.
    CONSTANT = enum.auto()  # Any other constant, such as a mask's -1e9 or an epsilon.
    POSITIONS = enum.auto()  # Arithmetic on iota.
    DATA = enum.auto()
    ACTIVATION = enum.auto()  # Data that has been through a product.


class Rounded(enum.IntEnum):
    """Whether a value has half's relative error already, so that rounding it adds little."""

    NO = enum.auto()
    IF_TOLERATED = enum.auto()  # From a matmul, which returns float32 where that is needed.
    ALWAYS = enum.auto()  # From a convolution, or from the function's own half value.


class Fact(NamedTuple):
    origin: Origin = Origin.DATA
    rounded: Rounded = Rounded.NO
    bounded: bool = False  # No input can be a mask or an epsilon outside half's range.
    small: bool = False  # Made by broadcasting, or from booleans: it does not count as full-size.
    tangent: bool = False  # In a custom JVP rule, it is linear in the tangents.
    terms: Terms = terms.OTHER
    is_stream: bool = False  # It is made from a sum of layers, by no product since.
    # Equal in values that are one array, up to a constant factor and the order of its elements.
    original: Hashable = None
    transposed: bool = False  # Its last two axes are that array's, swapped.
    source: Hashable = None  # Equal in values that are elementwise functions of one array.
    provenance: Provenance = Provenance()

    @property
    def is_activation(self) -> bool:
        return self.origin is Origin.ACTIVATION

    @property
    def is_positions(self) -> bool:
        return self.origin is Origin.POSITIONS

    @property
    def is_from_a_matmul(self) -> bool:
        """With at most a bias or a constant factor since."""
        is_linear = any(m.is_layer for m in self.provenance.monomials[-1:])
        return self.rounded is Rounded.IF_TOLERATED and is_linear

    def renamed(self, rename: Callable[[Hashable], Hashable]) -> "Fact":
        """The same, with the names that another graph has for its relatives."""
        return self._replace(
            original=self.original and rename(self.original),
            source=self.source and rename(self.source),
            provenance=self.provenance.renamed(rename),
        )

    def named(self, name: Hashable) -> "Fact":
        """The same of a value that is related to no other."""
        return self._replace(original=name, source=name, provenance=Provenance((name,)))

    def of_tangent(self) -> "Fact":
        return self._replace(tangent=True).named(None)


INPUT = Fact()
COMPUTED = Fact(Origin.ACTIVATION)
HALF = Fact(Origin.ACTIVATION, Rounded.ALWAYS, bounded=True)
