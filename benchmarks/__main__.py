"""Speed and peak memory of hyperloss, beside what one would write by hand and its peers.

A whole run on the CPU rewrites the tables of docs/benchmarks.md, and docs/speed.png. A run with
--parts, --jobs, --against or another device only prints its tables.
"""

import argparse
from functools import partial
from pathlib import Path

from benchmarks import jobs, measure, others, page, rows, tables


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=tables.PARTS)
    parser.add_argument("--jobs", nargs="+", choices=[*jobs.JOBS, *others.ALL])
    parser.add_argument("--seconds", type=float, default=2, help="of timing for each row")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--compile", action="store_true", help="add torch.compile to the peers, which is slow"
    )
    parser.add_argument(
        "--against",
        type=lambda text: Path(text).resolve(),
        metavar="PATH",
        help="also time the package of the checkout at PATH",
    )
    options = parser.parse_args()
    if options.against and not (options.against / "hyperloss" / "__init__.py").exists():
        parser.error(f"there is no hyperloss package in {options.against}")
    chosen = [name for part in options.parts or tables.PARTS for name in tables.PARTS[part].names]
    if missing := [name for name in options.jobs or [] if name not in chosen]:
        parser.error(f"none of the chosen parts has the job {missing[0]!r}")
    return options


def run_part(title: str, options: argparse.Namespace) -> dict[str, measure.Row]:
    """Print the part's table, each row as soon as it is measured."""
    part, found = tables.PARTS[title], {}
    part = part._replace(names=[n for n in part.names if not options.jobs or n in options.jobs])
    if not part.names:
        return found
    if title == "jobs" and options.compile:
        part = part._replace(measure_row=partial(rows.whole_job, with_compile=True))
    columns = [*part.columns]
    if options.against:
        columns += [f"{options.against.name}: {column}" for column in part.compared]
    print(f"\n{title}\n\n{tables.table({}, columns)}", flush=True)
    for name, row in tables.measure_rows(part, options.device, options.seconds, options.against):
        print(measure.table_line([name, *(row[column] for column in columns)]), flush=True)
        found[name] = row
    if title == "jobs":
        print(f"\n{tables.table(found, tables.MEMORY_COLUMNS)}")
    return found


def main() -> None:
    options = parse_options()
    print(machine := tables.describe_run(options.device, options.seconds, options.compile))
    results = {title: run_part(title, options) for title in options.parts or tables.PARTS}
    if not (options.parts or options.jobs or options.against) and options.device == "cpu":
        page.write({"machine": machine, **tables.blocks(results)})
        page.draw(results["jobs"], results["no-native"])
        print(f"\nWrote benchmarks.md and speed.png in {page.DOCS}.")


if __name__ == "__main__":
    main()
