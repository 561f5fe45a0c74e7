"""The rewritten program's values, and the casts between their readers and them."""

from collections import Counter
from collections.abc import Iterable

from jmp_rewrite._ir.graph import FLOAT32, Builder, Site, Value
from jmp_rewrite._ir.reasons import Note
from jmp_rewrite._plan.rules import Format

_MAX_HALF_SUM = 2  # Adding two half cotangents in half rounds once, as a float32 sum would.


class Values:
    """Casts are placed so that the gradients from a value's readers add up in float32.

    A cast to float32 is shared by all readers, and a cast to half is made again for each. A half
    value with many readers therefore goes through float32 and back, which XLA removes.
    """

    def __init__(self, held: dict[Value, Value], half_reads: Iterable[Value]) -> None:
        self.builder, self.held = Builder(), held
        self._half_reads = Counter(half_reads)
        self._widened: dict[Value, Value] = {}

    def read(self, traced: Value, format: Format | None, site: Site | None, note: Note) -> Value:
        value, note = self.held.get(traced, traced), note._replace(added=True)
        if value.dtype == traced.dtype:
            is_right = format is None or value.dtype == format.dtype
            return value if is_right else self.builder.cast(value, format.dtype, site, note)  # type: ignore[union-attr]
        if format and self._half_reads[traced] <= _MAX_HALF_SUM:
            return value
        if traced not in self._widened:
            made = value.node
            where = (
                (made.site, made.note._replace(added=True)) if made and made.note else (site, note)
            )
            self._widened[traced] = self.builder.cast(value, FLOAT32, *where)
        wide = self._widened[traced]
        return self.builder.cast(wide, format.dtype, site, note) if format else wide

    def format_of(self, traced: Value) -> Format | None:
        dtype = self.held.get(traced, traced).dtype
        return None if dtype == traced.dtype else Format(dtype)
