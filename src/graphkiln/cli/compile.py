"""`graphkiln compile`: writes a .kiln file, which loads without optimizing or packing."""

import argparse
from pathlib import Path

from graphkiln import InputError, Model
from graphkiln._base.files import check_destination
from graphkiln._base.names import printable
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
    parser.add_argument("--json", action="store_true", help="print the report of either as JSON")
    feeds.add_arguments(parser)


def _improved(model: Model, arguments: argparse.Namespace) -> Model:
    from graphkiln import search

    samples = feeds.gather(model.inputs, arguments)
    improve = search.search if arguments.search else search.tune
    with progress("Searching; Ctrl-C keeps the best so far", animate=False) as show:
        model, report = improve(model, samples, arguments.budget or search.DEFAULT_BUDGET, show)
    if arguments.json:
        totals = {name: value for name, value in vars(report).items() if name != "trials"}
        print_json(totals | {"lines": report.lines()})
    else:
        print("\n".join(map(printable, report.lines())))
    return model


def main(arguments: argparse.Namespace) -> int:
    searches = arguments.search or arguments.tune
    if not searches and (arguments.budget or arguments.input or arguments.dim or arguments.shape):
        raise InputError("a budget and sample inputs go with --search or --tune")
    if not searches and arguments.json:
        raise InputError("only --search and --tune have a report for --json")
    output = arguments.output or Path(f"{Path(arguments.model).stem}.kiln")
    check_destination(str(output))  # A search takes minutes.
    model = loading.load_model(arguments)
    if searches:
        model = _improved(model, arguments)
    with progress(f"Writing {output}"):
        model.save(output)
    note(f"Saved {output} ({output.stat().st_size / 1e6:,.1f} MB)")
    return 0
