"""Writes the results into docs/benchmarks.md, and draws docs/speed.png."""

import re
from pathlib import Path

from benchmarks.measure import Row

DOCS = Path(__file__).parents[1] / "docs"


def replace_blocks(text: str, blocks: dict[str, str]) -> str:
    """Put each block between the page's `<!-- begin NAME -->` and `<!-- end NAME -->`."""
    for name, block in blocks.items():
        found = re.search(f"<!-- begin {name} -->(.*?)<!-- end {name} -->", text, re.DOTALL)
        if not found:
            raise ValueError(f"The page has no markers for the block {name!r}.")
        text = f"{text[: found.start(1)]}\n\n{block}\n\n{text[found.end(1) :]}"
    return text


def write(blocks: dict[str, str], path: Path = DOCS / "benchmarks.md") -> None:
    path.write_text(replace_blocks(path.read_text("utf-8"), blocks), "utf-8")


def draw(jobs: dict[str, Row], no_native: dict[str, Row], path: Path = DOCS / "speed.png") -> None:
    """Bars that start at the speed of the hand-written version, on a logarithmic axis."""
    from matplotlib.figure import Figure

    series = {
        ("hyperloss", "tab:blue"): [row["over plain"] for row in jobs.values()],
        ("without the native executor", "tab:orange"): [no_native[n]["over plain"] for n in jobs],
    }
    if all(row["peer"] != "-" for row in jobs.values()):
        series["best peer", "0.65"] = [row["plain ms"] / row["peer ms"] for row in jobs.values()]
    figure = Figure(figsize=(8, 1.5 + 0.4 * len(jobs)), layout="constrained")
    axes = figure.add_subplot(xlabel="speed over the best hand-written version")
    for place, ((label, colour), ratios) in enumerate(series.items()):
        places = [row + 0.27 * (place - 1) for row in range(len(jobs))]
        axes.barh(places, [r - 1 for r in ratios], 0.27, left=1, color=colour, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(jobs)), jobs)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)
