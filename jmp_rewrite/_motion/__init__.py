"""Rewrites that change no value, and move work or data so that less is held in memory."""

from jmp_rewrite._motion.caches import update_in_place
from jmp_rewrite._motion.sinking import sink_expansions

__all__ = ["sink_expansions", "update_in_place"]
