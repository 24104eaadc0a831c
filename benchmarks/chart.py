"""The chart of the headline comparison."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks.measure import Figures

OURS, PEER = "#1f6fb2", "#9aa0a6"


def draw(title: str, runs: Mapping[str, Figures], file: Path) -> None:
    """A bar for each process. The last is ours."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1.9), layout="constrained")
    axes, seconds = figure.subplots(), [run["seconds"] for run in runs.values()]
    bars = axes.barh(list(runs), seconds, 0.6, color=[PEER] * (len(runs) - 1) + [OURS])
    axes.bar_label(
        bars, [f"{run['seconds']:.2f} s, {run['megabytes']:,.0f} MB" for run in runs.values()], padding=5
    )
    axes.set(xlim=(0, 1.35 * max(seconds)), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
    figure.suptitle(title, fontsize="medium")
    figure.savefig(file, dpi=130, metadata={"Software": None})
