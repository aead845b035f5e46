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

_FIGURES = ("ms", "share", "GFLOP/s", "GB/s", "of peak")
_TOP = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    feeds.add_arguments(parser)
    count: dict[str, Any] = {"type": loading.positive, "metavar": "N"}
    parser.add_argument("--runs", default=10, help="runs to time (default: 10)", **count)
    listed = parser.add_mutually_exclusive_group()
    listed.add_argument("--top", help=f"how many of the costliest nodes (default: {_TOP})", **count)
    listed.add_argument("--all", action="store_true", help="list every node, in running order")
    parser.add_argument(
        "--trace",
        type=Path,
        nargs="?",
        const=Path("trace.json"),
        metavar="FILE",
        help="write a trace for Perfetto (default: trace.json)",
    )
    parser.add_argument("--json", action="store_true", help="print the profile as JSON")


def _figures(row: Mapping[str, Any]) -> list[str]:
    rates = (f"{row[rate]:.1f}" if row[rate] else "" for rate in ("gflops", "gbytes"))
    of_peak = "in cache" if row["of_peak"] is None else f"{row['of_peak']:.0%}"
    return [f"{1000 * row['seconds']:.3f}", f"{row['share']:.1%}", *rates, of_peak]


def _print_totals(report: Mapping[str, Any]) -> None:
    seconds, threads, peak = report["seconds"], report["threads"], report["peak"]
    steps = sum(row["calls"] for row in report["kernels"])
    print(f"{1000 * seconds:.3f} ms in {steps:,} steps, on {threads} thread{'s' * (threads > 1)}")
    for amount, unit, rate, rate_unit, whose in (
        (report["flops"], "MFLOP", peak["gflops"], "GFLOP/s", "the"),
        (report["bytes"], "MB", peak["gbytes"], "GB/s", "main memory's"),
    ):
        if amount and seconds > 0:
            reached = f"{amount / seconds / 1e9:.1f} {rate_unit}"
            print(f"{amount / 1e6:,.1f} {unit} at {reached}; {whose} peak is {rate:.1f}")


def _print(report: Mapping[str, Any], nodes: list[dict[str, Any]]) -> None:
    _print_totals(report)
    print()
    rows = ([row["node"], row["computes"], row["kernel"], *_figures(row)] for row in nodes)
    print_table(("node", "computes", "kernel", *_FIGURES), rows, left=3)
    if left := len(report["nodes"]) - len(nodes):
        share = max(1 - sum(row["share"] for row in nodes), 0)
        print(f"The other {left:,} take {share:.0%}; --top N or --all lists them.")
    print()
    rows = ([row["kernel"], row["calls"], *_figures(row)] for row in report["kernels"])
    print_table(("kernel", "steps", *_FIGURES), rows)


def main(arguments: argparse.Namespace) -> int:
    model = loading.load_model(arguments)
    inputs = feeds.gather(model, arguments)
    with progress("Profiling", animate=False):
        report, steps = timing.profile(model, inputs, arguments.runs)
    if arguments.trace:
        with replacing(arguments.trace) as file:
            file.write(json.dumps(timing.trace(steps)).encode())
        note(f"Saved {arguments.trace}")
    nodes = report["nodes"]
    if arguments.top or not (arguments.all or arguments.json):
        nodes = sorted(nodes, key=lambda row: -row["seconds"])[: arguments.top or _TOP]
    if arguments.json:
        print_json(report | {"nodes": nodes})
    else:
        _print(report, nodes)
    return 0
