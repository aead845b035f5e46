"""`graphkiln verify`: compares a model's results with a reference's, and explains a difference."""

import argparse
from collections.abc import Iterator, Mapping
from typing import Any

from graphkiln._base.names import printable
from graphkiln._engine import kiln
from graphkiln.cli import feeds, loading
from graphkiln.cli.terminal import print_json, print_table, progress
from graphkiln.errors import UnsupportedError
from graphkiln.loading import opened_source
from graphkiln.reports import differences


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    feeds.add_arguments(parser)
    parser.add_argument(
        "--against",
        default="unoptimized",
        metavar="REFERENCE",
        help="unoptimized (the default), onnxruntime, or a device",
    )
    parser.add_argument(
        "--tolerance",
        type=loading.tolerance,
        default=2e-4,
        help="the largest error (default: 2e-4)",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def _conclusions(report: Mapping[str, Any]) -> Iterator[str]:
    if report["checksums"] is not None:
        yield f"All {report['checksums']} weights match their checksums."
    verdict = "agree with" if report["agrees"] else "DIFFER from"
    yield f"The results {verdict} {report['against']}, at a tolerance of {report['tolerance']:g}."
    if report["agrees"]:
        return
    if first := report["first"]:
        yield f"The first node to differ is {first['node']}, by {first['error']:.1e}."
    if report["rule"]:
        yield f"The rule responsible is {report['rule']}; --disable leaves it out."
    else:
        yield "They differ with every rule off, so the cause is a kernel or the reference."


def main(arguments: argparse.Namespace) -> int:
    path, against = loading.model_path(arguments), arguments.against
    with opened_source(path) as source:
        checksums = len(kiln.KilnFile(source).tensors) if kiln.is_kiln(source) else None
    if against == "onnxruntime" and checksums is not None:
        raise UnsupportedError("ONNX Runtime cannot read a .kiln file: verify its ONNX source")
    model = loading.load_model(arguments)
    inputs = feeds.gather(model.inputs, arguments)
    with progress(f"Comparing with {against}"):
        if against == "onnxruntime":
            reference = differences.onnxruntime_reference(path)
        else:
            optimize = against != "unoptimized"
            device = against if optimize else "cpu"
            reference = differences.graphkiln_reference(model, device, optimize)
        report = differences.compare(model, reference, inputs, arguments.tolerance)
    report |= {"against": against, "checksums": checksums}
    if arguments.json:
        print_json(report)
    else:
        print_table(("output", "error"), ((n, f"{e:.1e}") for n, e in report["errors"].items()))
        print("", *map(printable, _conclusions(report)), sep="\n")
    return 0 if report["agrees"] else 1
