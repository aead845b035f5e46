"""`graphkiln compile`: writes a .kiln file, which loads without optimizing or packing."""

import argparse
from pathlib import Path
from typing import Any

from graphkiln import InputError, Model
from graphkiln._base.files import check_destination
from graphkiln._base.names import printable
from graphkiln._engine.options import NARROW
from graphkiln.cli import feeds, loading
from graphkiln.cli.terminal import note, print_json, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: the model's name with .kiln"
    )
    effort = parser.add_mutually_exclusive_group()
    effort.add_argument("--tune", action="store_true", help="time each node's kernels and tilings")
    effort.add_argument("--search", action="store_true", help="tune, and try other programs too")
    parser.add_argument(
        "--budget", type=loading.positive, metavar="SECONDS", help="of either (default: 300)"
    )
    parser.add_argument(
        "--max-error",
        type=loading.tolerance,
        metavar="E",
        help="keep just enough layers wider than --precision to meet this on the inputs, "
        "which may hold several samples",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    feeds.add_arguments(parser)


def _improved(
    model: Model, sample: dict[str, Any], arguments: argparse.Namespace
) -> tuple[Model, dict[str, Any]]:
    from graphkiln import search

    improve = search.search if arguments.search else search.tune
    with progress("Searching; Ctrl-C keeps the best so far", animate=False) as show:
        model, report = improve(model, sample, arguments.budget or search.DEFAULT_BUDGET, show)
    if not arguments.json:
        print("\n".join(map(printable, report.lines())))
    totals = {name: value for name, value in vars(report).items() if name != "trials"}
    return model, totals | {"lines": report.lines()}


def _limited(
    model: Model, samples: list[dict[str, Any]], arguments: argparse.Namespace
) -> tuple[Model, dict[str, Any]]:
    from graphkiln import precision
    from graphkiln.cli import narrowing

    with progress("Choosing layers", animate=False) as show:
        model, report = precision.limit_error(model, samples, arguments.max_error, show)
    findings = narrowing.as_json(model, report) | {"samples": len(samples)}
    if not arguments.json:
        narrowing.print_report(findings)
    note(f"The error is {report.error:.1e} on the worst of {len(samples)} sample(s).")
    if model.precision not in NARROW:
        note(f"Nothing narrower than float32 meets {arguments.max_error:g}: the file is 32-bit.")
    return model, findings


def main(arguments: argparse.Namespace) -> int:
    searches, limits = arguments.search or arguments.tune, arguments.max_error is not None
    if not searches and arguments.budget:
        raise InputError("a budget goes with --search or --tune")
    if not (searches or limits) and (arguments.input or arguments.dim or arguments.shape):
        raise InputError("sample inputs go with --search, --tune or --max-error")
    if not (searches or limits) and arguments.json:
        raise InputError("only --search, --tune and --max-error have a report for --json")
    if limits and not (arguments.precision in NARROW and arguments.input):
        raise InputError("--max-error needs --precision 16-bit or 8-bit, and real inputs from -i")
    output = arguments.output or Path(f"{Path(arguments.model).stem}.kiln")
    check_destination(str(output))  # A search takes minutes.
    model = loading.load_model(arguments)
    samples = feeds.samples(model, arguments) if searches or limits else []
    report: dict[str, Any] = {}
    if searches:
        model, report = _improved(model, samples[0], arguments)
    if limits:  # This comes last, so that nothing changes the error afterwards.
        model, report["precision"] = _limited(model, samples, arguments)
    if arguments.json:
        print_json(report if searches else report["precision"])
    with progress(f"Writing {output}"):
        model.save(output)
    note(f"Saved {output} ({output.stat().st_size / 1e6:,.1f} MB)")
    return 0
