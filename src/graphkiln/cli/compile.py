"""`graphkiln compile`: writes a .kiln file, which loads without optimizing or packing."""

import argparse
from pathlib import Path

from graphkiln.cli import loading
from graphkiln.cli.terminal import note, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: the model's name with .kiln"
    )


def main(arguments: argparse.Namespace) -> int:
    model = loading.load_model(arguments)
    output = arguments.output or Path(f"{Path(arguments.model).stem}.kiln")
    with progress(f"Writing {output}"):
        model.save(output)
    note(f"Saved {output} ({output.stat().st_size / 1e6:,.1f} MB)")
    return 0
