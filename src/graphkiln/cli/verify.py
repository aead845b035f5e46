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
from graphkiln.reports import differences, references
from graphkiln.reports.folding import folded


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


def _explanation(report: Mapping[str, Any]) -> Iterator[str]:
    cause, first = report["cause"], report["first"]
    if first:
        yield (
            f"The first node at fault is {first['node']}: on the same operands, its result is off "
            f"by {first['error']:.1e}."
        )
    elif report["checked"]:
        yield (
            "No node is at fault: given the same operands, each is within the tolerance or within "
            f"rounding ({report['checked']:,} could be compared)."
        )
    if cause == "random":
        yield "The model draws random numbers, so its outputs cannot be compared."
    elif cause == "rounding":
        yield (
            "The model amplifies rounding: nudging the last digits of its inputs and constants "
            f"moves the unoptimized outputs by {report['noise']:.1e}."
        )
    elif cause == "rule":
        yield f"The rule responsible is {report['rule']}; --disable leaves it out."
    else:
        yield "No rule is responsible, so the cause is a kernel, a stored plan or the reference."


def _conclusions(report: Mapping[str, Any]) -> Iterator[str]:
    if report["checksums"] is not None:
        yield f"All {report['checksums']} weights match their checksums."
    against, tolerance = report["against"], f"{report['tolerance']:g}"
    if report["agrees"]:
        yield f"The results agree with {against}, at a tolerance of {tolerance}."
    elif report["passes"]:
        yield f"The results differ from {against} by over {tolerance}, but through no fault."
    else:
        yield f"The results DIFFER from {against}, at a tolerance of {tolerance}."
    if report["agrees"]:
        return
    if against == "float32":
        yield "`graphkiln compile --max-error` keeps just enough layers wider."
    else:
        yield from _explanation(report)


def _against_float32(
    model: Model, arguments: argparse.Namespace, tolerance: float
) -> dict[str, Any]:
    samples = feeds.samples(model, arguments)
    with progress("Comparing with float32", animate=False, logged=True) as show:
        report = precision.measure(model, samples, show)
    verdict = {"agrees": report.error <= tolerance, "tolerance": tolerance, "against": "float32"}
    return verdict | narrowing.as_json(model, report)


def _against_reference(
    model: Model, path: Path, arguments: argparse.Namespace, tolerance: float
) -> dict[str, Any]:
    inputs, against = feeds.gather(model, arguments), arguments.against or "unoptimized"
    reference: references.Reference
    if against == "onnxruntime":
        reference = references.OnnxRuntime(path)
    else:
        optimize = against != "unoptimized"
        reference = references.Graphkiln(model, against if optimize else "cpu", optimize)
    with progress(f"Comparing with {against}", logged=True) as show:
        return differences.compare(model, reference, inputs, tolerance, show) | {"against": against}


def _print_errors(report: Mapping[str, Any]) -> None:
    errors = report["errors"]
    families = folded(errors, str, lambda name: errors[name] <= report["tolerance"])
    rows = ((name, f"{max(errors[each] for each in names):.1e}") for name, names in families)
    print_table(("output", "error"), rows)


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
    # A tolerance that was asked for binds, whatever the cause.
    is_excused = report.get("cause") in ("rounding", "random") and arguments.tolerance is None
    report["passes"] = report["agrees"] or is_excused
    if arguments.json:
        print_json(report)
    else:
        (narrowing.print_report if is_narrow else _print_errors)(report)
        print("", *map(printable, _conclusions(report)), sep="\n")
    return 0 if report["passes"] else 1
