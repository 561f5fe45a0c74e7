"""Rewrites that change no value, and move work or data so that less is held in memory."""

from jmp_rewrite._motion.bits import carry_caches_as_bits
from jmp_rewrite._motion.caches import update_in_place
from jmp_rewrite._motion.sinking import sink_expansions
from jmp_rewrite._motion.stacks import read_stacks_in_place

__all__ = ["carry_caches_as_bits", "read_stacks_in_place", "sink_expansions", "update_in_place"]
