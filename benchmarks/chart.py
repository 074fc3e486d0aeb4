"""The speed results as one picture."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.measure import PLAIN, Result

_COLOURS = {"best other peer": "0.65", "hyperloss": "tab:blue"}
_BELOW = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.13), "frameon": False}


def draw(
    jobs: dict[str, Result],
    workloads: dict[str, Result],
    scaling: dict[str, dict[int, Result]],
    path: Path,
) -> None:
    """One panel for each of the three that has results."""
    panels = [
        (_bars, jobs, "By whole job"),
        (_bars, workloads, "By workload"),
        (_lines, scaling, "By number of sets"),
    ]
    panels = [(plot, results, title) for plot, results, title in panels if results]
    figure = Figure(figsize=(6 * max(len(panels), 1), 5.5), layout="constrained")
    for place, (plot, results, title) in enumerate(panels, 1):
        plot(figure.add_subplot(1, len(panels), place, title=title), results)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def _bars(axes: Axes, speed: dict[str, Result]) -> None:
    for row, result in enumerate(speed.values()):
        ratios = {"hyperloss": result.over_plain()}
        if others := [name for name in result.ms if name not in (*PLAIN, "hyperloss")]:
            ratios["best other peer"] = max(map(result.over_plain, others))
        for place, (name, colour) in enumerate(_COLOURS.items()):
            if name in ratios:
                label = None if row else name
                axes.barh(row + 0.4 * (place - 0.5), ratios[name], 0.4, color=colour, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(speed)), speed)
    axes.invert_yaxis()
    axes.set(xlabel="speed over the better of a loop and plain vmap")
    axes.legend(**_BELOW, ncols=2, columnspacing=1)


def _lines(axes: Axes, scaling: dict[str, dict[int, Result]]) -> None:
    for place, (name, results) in enumerate(scaling.items()):
        style = "o-" if place < 10 else "s--"  # The colours repeat after ten.
        axes.loglog(list(results), [r.over_plain() for r in results.values()], style, label=name)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xlabel="K", ylabel="speed over the better of a loop and plain vmap")
    ticks = [0.5, 1, 2, 4, 8, 16, 32]
    axes.set_yticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.legend(**_BELOW, ncols=4, columnspacing=1)
