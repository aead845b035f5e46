"""`graphkiln verify`: compares a model's results with a reference's, and explains a difference."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphkiln import Model, precision
from graphkiln._base.names import printable
from graphkiln._engine import kiln
from graphkiln._engine.options import NARROW
from graphkiln.cli import feeds, loading, narrowing
from graphkiln.cli.terminal import print_json, print_table, progress
from graphkiln.errors import UnsupportedError
from graphkiln.loading import opened_source
from graphkiln.reports import differences


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    feeds.add_arguments(parser)
    parser.add_argument(
        "--against",
        metavar="REFERENCE",
        help="unoptimized, onnxruntime, or a device (default: unoptimized; but a 16-bit or 8-bit "
        "model on the CPU is compared with itself in float32)",
    )
    loading.add_tolerance_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def _conclusions(report: Mapping[str, Any]) -> Iterator[str]:
    if report["checksums"] is not None:
        yield f"All {report['checksums']} weights match their checksums."
    verdict = "agree with" if report["agrees"] else "DIFFER from"
    yield f"The results {verdict} {report['against']}, at a tolerance of {report['tolerance']:g}."
    if report["agrees"]:
        return
    if report["against"] == "float32":
        yield "`graphkiln compile --max-error` keeps just enough layers wider."
        return
    if first := report["first"]:
        yield f"The first node to differ is {first['node']}, by {first['error']:.1e}."
    if report["rule"]:
        yield f"The rule responsible is {report['rule']}; --disable leaves it out."
    else:
        yield "They differ with every rule off, so the cause is a kernel or the reference."


def _against_float32(
    model: Model, arguments: argparse.Namespace, tolerance: float
) -> dict[str, Any]:
    samples = feeds.samples(model.inputs, arguments)
    with progress("Comparing with float32", animate=False) as show:
        report = precision.measure(model, samples, show)
    verdict = {"agrees": report.error <= tolerance, "tolerance": tolerance, "against": "float32"}
    return verdict | narrowing.as_json(model, report)


def _against_reference(
    model: Model, path: Path, arguments: argparse.Namespace, tolerance: float
) -> dict[str, Any]:
    inputs, against = feeds.gather(model.inputs, arguments), arguments.against or "unoptimized"
    with progress(f"Comparing with {against}"):
        if against == "onnxruntime":
            reference = differences.onnxruntime_reference(path)
        else:
            optimize = against != "unoptimized"
            device = against if optimize else "cpu"
            reference = differences.graphkiln_reference(model, device, optimize)
        return differences.compare(model, reference, inputs, tolerance) | {"against": against}


def _print_errors(report: Mapping[str, Any]) -> None:
    print_table(("output", "error"), ((n, f"{e:.1e}") for n, e in report["errors"].items()))


def main(arguments: argparse.Namespace) -> int:
    path, against = loading.model_path(arguments), arguments.against
    with opened_source(path) as source:
        checksums = len(kiln.KilnFile(source).tensors) if kiln.is_kiln(source) else None
    if against == "onnxruntime" and checksums is not None:
        raise UnsupportedError("ONNX Runtime cannot read a .kiln file: verify its ONNX source")
    model = loading.load_model(arguments)
    tolerance = loading.chosen_tolerance(arguments, model.precision)
    is_narrow = not against and model.precision in NARROW and arguments.device == "cpu"
    if is_narrow:
        report = _against_float32(model, arguments, tolerance)
    else:
        report = _against_reference(model, path, arguments, tolerance)
    report["checksums"] = checksums
    if arguments.json:
        print_json(report)
    else:
        (narrowing.print_report if is_narrow else _print_errors)(report)
        print("", *map(printable, _conclusions(report)), sep="\n")
    return 0 if report["agrees"] else 1
