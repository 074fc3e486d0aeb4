"""The speed results as one picture."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure import OURS, PLAIN, Result

_COLOURS = {"best other peer": "0.65", "hyperloss": "tab:blue", "hyperloss compiled": "tab:cyan"}
_BELOW = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.13), "frameon": False}


def draw(speed: dict[str, Result], scaling: dict[str, dict[int, Result]], path: Path) -> None:
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    bars, lines = figure.subplots(1, 2)
    for row, result in enumerate(speed.values()):
        ratios = {name: result.over_plain(name) for name in OURS if name in result.ms}
        if others := [name for name in result.ms if name not in (*PLAIN, *OURS)]:
            ratios["best other peer"] = max(map(result.over_plain, others))
        for place, (name, colour) in enumerate(_COLOURS.items()):
            if name in ratios:
                label = None if row else name
                bars.barh(row + 0.27 * (place - 1), ratios[name], 0.27, color=colour, label=label)
    bars.axvline(1, color="black", linewidth=0.8)
    bars.set_yticks(range(len(speed)), speed)
    bars.invert_yaxis()
    bars.set(xlabel="speed over the better of a loop and plain vmap", title="By workload")
    bars.legend(**_BELOW, ncols=3, columnspacing=1)

    for name, results in scaling.items():
        lines.loglog(list(results), [r.over_plain() for r in results.values()], "o-", label=name)
    lines.axhline(1, color="black", linewidth=0.8)
    lines.set(xlabel="K", ylabel="speed of hyperloss over the same", title="By number of sets")
    lines.set_yticks([0.25, 0.5, 1, 2, 4, 8], ["0.25", "0.5", "1", "2", "4", "8"])
    lines.minorticks_off()
    lines.legend(**_BELOW, ncols=4, columnspacing=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
