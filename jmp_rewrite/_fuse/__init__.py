"""Graph to graph: finds what a run of ops means, so that it can run in a better form.

A user's custom rule, or an op that the policy keeps, ends a match.
"""

from jmp_rewrite._fuse.options import Options
from jmp_rewrite._fuse.passes import fuse

__all__ = ["Options", "fuse"]
