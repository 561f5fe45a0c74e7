"""The plot of a diagnosis."""

from collections import defaultdict
from collections.abc import Sequence

import jax.numpy as jnp
import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from jmp_rewrite._inspection import display
from jmp_rewrite._inspection.ranges import ValueRow

_MAX_LAYERS = 48
_PASSES = {False: ("forward", "tab:blue", -0.15), True: ("backward", "tab:orange", 0.15)}


def plot_ranges(values: Sequence[ValueRow], dtype: str, ax: Axes | None) -> Axes:
    """A bar for each layer and pass, from its values' smallest RMS to their largest magnitude."""
    values = [value for value in values if value.max_abs]
    layers = display.layers([v.path for v in values], [v.source for v in values], _MAX_LAYERS)
    rows = {name: row for row, name in enumerate(dict.fromkeys(layers))}
    groups = defaultdict(list)
    for layer, value in zip(layers, values, strict=True):
        groups[rows[layer], value.backward].append(value)
    if ax is None:
        _, ax = plt.subplots(figsize=(9, 1.8 + 0.22 * len(rows)), layout="constrained")

    info = jnp.finfo(dtype)
    bars = {}
    for (row, backward), group in groups.items():
        label, color, offset = _PASSES[backward]
        low, high = min(v.rms for v in group), max(v.max_abs for v in group)
        (bars[label],) = ax.plot([low, high], [row + offset] * 2, "|-", color=color, linewidth=3)
        if high > float(info.max):
            (bars["overflow"],) = ax.plot(high, row + offset, "X", color="tab:red")
    bars[f"largest {dtype}"] = ax.axvline(float(info.max), color="tab:red")
    bars["smallest normal"] = ax.axvline(float(info.tiny), color="gray", linestyle="--")
    bars["smallest nonzero"] = ax.axvline(float(info.smallest_subnormal), color="gray")
    ax.set(xscale="log", xlabel="magnitude, from smallest RMS to largest value")
    ax.set_yticks(list(rows.values()), list(rows), fontsize=8, parse_math=False)
    ax.set_ylim(len(rows), -1)
    ax.legend(bars.values(), bars.keys(), fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
