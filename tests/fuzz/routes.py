"""The programs for each route, and the context that they run in."""

import contextlib
import functools

import cudnn_on_cpu

from fuzz import attentions, losses

ROUTES = {
    "kernel": (functools.partial(attentions.program, "kernel"), cudnn_on_cpu.installed),
    "blocks": (functools.partial(attentions.program, "blocks"), contextlib.nullcontext),
    "tiles": (losses.program, contextlib.nullcontext),
}
