"""`graphkiln optimize`: writes the simplified graph as standard ONNX, and shows what changed."""

import argparse
from pathlib import Path

from graphkiln._engine.compiler import Compiler
from graphkiln._engine.options import LoadOptions
from graphkiln.cli import loading
from graphkiln.cli.terminal import note, print_json, print_table, progress
from graphkiln.export import standard
from graphkiln.loading import opened_source
from graphkiln.reports.contents import file_census, message


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_argument(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    loading.add_disable_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the table as JSON")


def main(arguments: argparse.Namespace) -> int:
    path = loading.model_path(arguments)
    with progress(f"Optimizing {arguments.model}"):
        options = LoadOptions.checked(0, True, (), (), arguments.disable)
        with opened_source(path) as source:
            compiler = Compiler.reading(source, options)
            graph = compiler.standard()
        before = file_census(message(source))
        after = file_census(standard.export(graph, compiler.description(), arguments.output))
    note(f"Saved {arguments.output}")
    if arguments.json:
        print_json({"before": before, "after": after})
        return 0
    kinds = sorted(before["operators"] | after["operators"])
    rows = [(kind, before["operators"][kind], after["operators"][kind]) for kind in kinds]
    rows += ((f"all {total}", before[total], after[total]) for total in ("nodes", "parameters"))
    cells = ((name, f"{a:,}", f"{b:,}", f"{b - a:+,}" if a != b else "") for name, a, b in rows)
    print_table(("operator", "before", "after", "change"), cells)
    return 0
