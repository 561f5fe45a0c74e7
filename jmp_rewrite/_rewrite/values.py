"""The rewritten program's values, and the casts between their readers and them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax.extend.core import Literal, Var

from jmp_rewrite._compat import Atom
from jmp_rewrite._rewrite.casts import cast
from jmp_rewrite._rewrite.facts import FLOAT32, is_float32


class Values:
    """Casts are placed so that the gradients from a value's readers add up in float32.

    A cast to float32 is shared by all readers, and a cast to half is made again for each. A half
    value with many readers therefore goes through float32 and back, which XLA removes.
    """

    def __init__(self, half: np.dtype, inputs: dict[Var, Any], half_reads: Iterable[Atom]) -> None:
        self.half, self.stored = half, inputs
        self._half_reads = Counter(v for v in half_reads if isinstance(v, Var))
        self._widened: dict[Var, Any] = {}

    def read(self, atom: Atom, half: bool) -> Any:
        if isinstance(atom, Literal):
            return cast(atom.val, self.half) if half else atom.val
        value = self.stored[atom]
        if not self.is_narrowed(atom):
            return cast(value, self.half) if half and value.dtype != self.half else value
        if half and self._half_reads[atom] <= 2:
            return value
        if atom not in self._widened:
            self._widened[atom] = cast(value, FLOAT32)
        return cast(self._widened[atom], self.half) if half else self._widened[atom]

    def is_narrowed(self, v: Var) -> bool:
        return is_float32(v) and self.stored[v].dtype == self.half

    def forget(self, variables: Iterable[Var]) -> None:
        """Lets an eager call free what nothing reads any more."""
        for v in variables:
            self.stored.pop(v, None)
            self._widened.pop(v, None)
