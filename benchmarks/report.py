"""The results of `race` and `step_cost`, as a table, JSON and a chart."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

BASELINE = "by-hand"
# A figure's heading, the unit that it is printed in, and its decimals.
METRICS = {
    "seconds": ("ms a step", 1e-3, 2),
    "peak_bytes": ("peak MiB", 2**20, 0),
    "temp_bytes": ("temp MiB", 2**20, 0),
    "moved_bytes": ("moved MiB", 2**20, 0),
}
TITLES = {
    "seconds": "time for a step (lower is better)",
    "peak_bytes": "peak memory (lower is better)",
    "temp_bytes": "temporary memory (lower is better)",
    "moved_bytes": "bytes moved (lower is better)",
}
COLORS = {
    "float32": "#c4c4c4",
    "by-hand": "#555555",
    "by-hand-kernel": "#000000",
    "jmp": "#e69f00",
    "autocast-bf16": "#0072b2",
    "autocast-f16": "#56b4e9",
    "autocast-fp8": "#d55e00",
    "autocast-unfused": "#8fa9bd",
    "autocast-tiled": "#009e73",
    "autocast-8bit": "#7b6fd0",
    "autocast-4bit": "#3d2c8d",
    "torch-bf16": "#cc79a7",
    "torch-compiled": "#8c3c68",
}

Case = tuple[str, str, str]  # Model, mode and variant.


class Figures(TypedDict, total=False):
    seconds: float
    peak_bytes: int
    temp_bytes: int
    moved_bytes: int
    losses: list[float]  # Of the first few steps.
    fault: str  # Why the other figures are missing, or not to be trusted.


@dataclasses.dataclass
class Report:
    source: str  # Where the figures come from. Only reports with the same source merge.
    rows: dict[Case, Figures] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, paths: Iterable[Path]) -> "Report":
        """Merges saved reports. Where two hold the same case, the later one wins."""
        saved = [json.loads(path.read_text("utf-8")) for path in paths]
        sources = sorted({report["source"] for report in saved})
        if len(sources) != 1:
            raise ValueError(f"figures from different sources cannot be compared: {sources}")
        rows = (row for report in saved for row in report["rows"])
        return cls(sources[0], {(r["model"], r["mode"], r["variant"]): r["figures"] for r in rows})

    def save(self, path: Path) -> None:
        """Writes the table too, beside the JSON file."""
        rows = [
            dict(model=model, mode=mode, variant=variant, figures=self.rows[model, mode, variant])
            for model, mode, variant in self._cases()
        ]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"source": self.source, "rows": rows}, indent=1) + "\n", "utf-8")
        path.with_suffix(".md").write_text(self.table() + "\n", "utf-8")

    def ratio(self, case: Case, metric: str) -> float | None:
        value = self.rows.get(case, {}).get(metric)
        baseline = self.rows.get((*case[:2], BASELINE), {}).get(metric)
        return value / baseline if value is not None and baseline else None

    def table(self) -> str:
        """In Markdown."""
        cases = self._cases()
        labels = enumerate(("model", "mode", "variant"))
        columns = [([label, *(case[i] for case in cases)], "<") for i, label in labels]
        for metric in self._metrics():
            heading, unit, decimals = METRICS[metric]
            values = (self.rows[case].get(metric) for case in cases)
            cells = ("" if x is None else f"{x / unit:,.{decimals}f}" for x in values)
            ratios = (self.ratio(case, metric) for case in cases)
            columns.append(([heading, *cells], ">"))
            columns.append(([f"vs {BASELINE}", *(f"{x:.2f}x" if x else "" for x in ratios)], ">"))
        losses = [self.rows[case].get("losses") for case in cases]
        if any(losses):
            cells = (f"{x[0]:.3f} to {x[-1]:.3f}" if x else "" for x in losses)
            columns.append((["loss", *cells], ">"))
        faults = [self.rows[case].get("fault", "") for case in cases]
        if any(faults):
            columns.append((["fault", *faults], "<"))
        lines = zip(*(_padded(*column) for column in columns), strict=True)
        return "\n".join([self.source, "", *(f"| {' | '.join(line)} |" for line in lines)])

    def chart(self, path: Path) -> None:
        """Draws each figure as a ratio to the baseline: one panel for each mode and metric."""
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch

        (models, modes, variants), metrics = self._axes(), self._metrics()
        size = (max(4.5, 1.3 * len(models)) * len(metrics), 2.8 * len(modes) + 0.8)
        figure = Figure(figsize=size, layout="constrained")
        panels, width = (
            figure.subplots(len(modes), len(metrics), squeeze=False),
            0.85 / len(variants),
        )
        for mode, row in zip(modes, panels, strict=True):
            for metric, panel in zip(metrics, row, strict=True):
                for index, variant in enumerate(variants):
                    offset = (index - (len(variants) - 1) / 2) * width
                    for x, model in enumerate(models):
                        if ratio := self.ratio((model, mode, variant), metric):
                            bar = panel.bar(x + offset, ratio, width, color=COLORS[variant])
                            panel.bar_label(bar, fmt="%.2f", fontsize=7, rotation=90, padding=2)
                panel.axhline(1, color="black", linewidth=0.6, zorder=0)
                panel.set_xticks(range(len(models)), models)
                panel.set_title(f"{mode}: {TITLES[metric]}", fontsize=10)
                panel.margins(y=0.18)
                panel.spines[["top", "right"]].set_visible(False)
            row[0].set_ylabel(f"ratio to {BASELINE}")
        keys = [Patch(color=COLORS[variant], label=variant) for variant in variants]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
        figure.suptitle(self.source)
        figure.savefig(path, dpi=120)

    def _metrics(self) -> list[str]:
        return [m for m in METRICS if any(m in figures for figures in self.rows.values())]

    def _axes(self) -> tuple[list[str], list[str], list[str]]:
        models, modes, variants = (list(dict.fromkeys(c[i] for c in self.rows)) for i in range(3))
        return models, sorted(modes), sorted(variants, key=list(COLORS).index)

    def _cases(self) -> list[Case]:
        axes = self._axes()
        return sorted(self.rows, key=lambda case: tuple(map(list.index, axes, case)))


def _padded(cells: list[str], align: str) -> list[str]:
    """A column, with a rule under its heading. A long cell does not widen the others."""
    width = min(max(map(len, cells)), 20)
    heading, *rest = (f"{cell:{align}{width}}" for cell in cells)
    return [heading, "-" * (width - 1) + (":" if align == ">" else "-"), *rest]
