"""`graphkiln shard`: writes each rank's share of a model, and shows its memory and traffic."""

import argparse
from pathlib import Path

from graphkiln.cli import loading
from graphkiln.cli.terminal import note, print_json, print_table, progress
from graphkiln.distributed import shard


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_argument(parser)
    parser.add_argument("-n", "--ranks", type=loading.positive, required=True, metavar="N")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--parallel", choices=loading.STRATEGIES, default="tensor")
    parser.add_argument("--json", action="store_true", help="print the table as JSON")


def main(arguments: argparse.Namespace) -> int:
    path = loading.model_path(arguments)
    with progress(f"Dividing {arguments.model}"):
        loads = shard(path, arguments.output, arguments.ranks, arguments.parallel)
    note(f"Saved {arguments.output}")
    if arguments.json:
        print_json({"ranks": [load._asdict() for load in loads]})
        return 0
    rows = ([f"{number:,}" for number in (rank, *load)] for rank, load in enumerate(loads))
    print_table(("rank", "bytes of weights", "exchanges per run", "bytes sent per run"), rows)
    note("Traffic is for a run in which every free size is 1.")
    return 0
