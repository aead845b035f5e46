"""`graphkiln profile`: each node's kernel, time and rates, against the measured peak."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphkiln._base.files import replacing
from graphkiln.cli import feeds, loading
from graphkiln.cli.terminal import note, print_json, print_table, progress
from graphkiln.reports import timing

_HEADER = ("kernel", "calls", "ms", "share", "GFLOP/s", "GB/s", "of peak")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    feeds.add_arguments(parser)
    count: dict[str, Any] = {"type": loading.positive, "metavar": "N"}
    parser.add_argument("--runs", default=10, help="runs to time (default: 10)", **count)
    parser.add_argument("--top", help="list only the slowest nodes", **count)
    parser.add_argument(
        "--trace",
        type=Path,
        nargs="?",
        const=Path("trace.json"),
        metavar="FILE",
        help="write a trace for Perfetto (default: trace.json)",
    )
    parser.add_argument("--json", action="store_true", help="print the profile as JSON")


def _cells(row: Mapping[str, Any]) -> list[object]:
    rates = (f"{row[rate]:.1f}" if row[rate] else "" for rate in ("gflops", "gbytes"))
    time = f"{1000 * row['seconds']:.3f}", f"{row['share']:.1%}"
    return [row["kernel"], row["calls"], *time, *rates, f"{row['of_peak']:.0%}"]


def main(arguments: argparse.Namespace) -> int:
    model = loading.load_model(arguments)
    inputs = feeds.gather(model.inputs, arguments)
    with progress("Profiling", animate=False):
        report, steps = timing.profile(model, inputs, arguments.runs)
    if arguments.trace:
        with replacing(arguments.trace) as file:
            file.write(json.dumps(timing.trace(steps)).encode())
        note(f"Saved {arguments.trace}")
    if arguments.top:
        report["nodes"] = sorted(report["nodes"], key=lambda row: -row["seconds"])[: arguments.top]
    if arguments.json:
        print_json(report)
        return 0
    print_table(("node", *_HEADER), ([row["node"], *_cells(row)] for row in report["nodes"]), 2)
    print()
    print_table(_HEADER, map(_cells, report["kernels"]))
    peak = report["peak"]
    print(
        f"\n{1000 * report['seconds']:.3f} ms in all. The peak with threads={report['threads']} is "
        f"{peak['gflops']:.0f} GFLOP/s and {peak['gbytes']:.1f} GB/s."
    )
    return 0
