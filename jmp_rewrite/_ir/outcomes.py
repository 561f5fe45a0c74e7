"""What the fusing passes decided about each attention and each large loss."""

import enum
from typing import NamedTuple


class Pattern(enum.StrEnum):
    ATTENTION = "attention"
    LOSS = "loss"
    SOFTMAX = "softmax"  # One between two products that is not an attention's.


class Route(enum.StrEnum):
    AS_WRITTEN = "as written"
    KERNEL = "kernel"
    BLOCKS = "blocks"
    TILES = "tiles"


class Outcome(NamedTuple):
    """Kept in the site of a pattern's first product, or of the kernel that replaces it."""

    pattern: Pattern
    route: Route
    reason: str  # Only for reports.
    kernel: str | None = None  # On the kernel's route, its name.
    tile_rows: int | None = None  # On the tiles' route, how many rows a tile has.
    is_read_elsewhere: bool = False  # It is as written because something else reads its scores.

    @property
    def route_name(self) -> str | None:
        """As `Policy.attention` and reports spell it."""
        return None if self.route is Route.AS_WRITTEN else self.kernel or self.route.value


class SoftmaxRole(enum.Enum):
    """The `role` parameter of a softmax node."""

    UNEXAMINED = enum.auto()  # The search for attention may still start from it.
    PLAIN = enum.auto()
    ATTENTION = enum.auto()  # Its scores are held in float32, as in a flash kernel.
