"""The results of `step_cost`, as a table, JSON and a chart."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path

BASELINE = "by-hand"
# A figure's heading, and the unit it is printed in.
METRICS = {
    "examples_per_second": ("examples/s", 1),
    "peak_bytes": ("peak MiB", 2**20),
    "temp_bytes": ("temp MiB", 2**20),
    "moved_bytes": ("moved MiB", 2**20),
}
TITLES = {
    "examples_per_second": "examples a second (higher is better)",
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
    "torch-bf16": "#cc79a7",
}

Case = tuple[str, str, str]  # Model, mode and variant.
Figures = dict[str, float]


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
        rows = [
            dict(model=model, mode=mode, variant=variant, figures=self.rows[model, mode, variant])
            for model, mode, variant in self._cases()
        ]
        path.write_text(json.dumps({"source": self.source, "rows": rows}, indent=1) + "\n", "utf-8")

    def ratio(self, case: Case, metric: str) -> float | None:
        value = self.rows.get(case, {}).get(metric)
        baseline = self.rows.get((*case[:2], BASELINE), {}).get(metric)
        return value / baseline if value is not None and baseline else None

    def table(self) -> str:
        """In Markdown."""
        metrics = self._metrics()
        lines = [["model", "mode", "variant"]]
        for metric in metrics:
            lines[0] += [METRICS[metric][0], f"vs {BASELINE}"]
        for case in self._cases():
            lines.append(list(case))
            for metric in metrics:
                value, ratio = self.rows[case].get(metric), self.ratio(case, metric)
                lines[-1].append("" if value is None else f"{value / METRICS[metric][1]:,.0f}")
                lines[-1].append("" if ratio is None else f"{ratio:.2f}x")
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * n if i < 3 else "-" * (n - 1) + ":" for i, n in enumerate(widths)])
        padded = (
            [c.ljust(widths[i]) if i < 3 else c.rjust(widths[i]) for i, c in enumerate(line)]
            for line in lines
        )
        return "\n".join([self.source, "", *(f"| {' | '.join(line)} |" for line in padded)])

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
