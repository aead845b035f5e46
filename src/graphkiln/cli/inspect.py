"""`graphkiln inspect`: what a model holds, what becomes of it, and what a device cannot run."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from graphkiln import Model
from graphkiln._base.files import replacing
from graphkiln._base.names import printable
from graphkiln.cli import feeds, loading
from graphkiln.cli.terminal import note, print_json, print_table, progress
from graphkiln.devices import allowlist
from graphkiln.errors import InputError, UnsupportedError
from graphkiln.loading import opened_source
from graphkiln.reports import contents, page, timing

_PROFILED_RUNS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    feeds.add_arguments(parser)
    parser.add_argument("--memory", action="store_true", help="show the memory plan")
    parser.add_argument(
        "--allowlist",
        action="store_true",
        help="list the InfiniOps operators that it needs, as is done for any device but cpu",
    )
    parser.add_argument(
        "--html",
        type=Path,
        nargs="?",
        const=Path("report.html"),
        metavar="FILE",
        help="write a page with the graphs, memory plan and profile (default: report.html)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    # A node that the device refuses is something to report here, not a failure.
    parser.set_defaults(fallback="cpu")


def _file(arguments: argparse.Namespace) -> onnx.ModelProto:
    with opened_source(loading.model_path(arguments)) as source:
        return contents.message(source)


def _refused(proto: onnx.ModelProto, error: UnsupportedError) -> dict[str, Any]:
    summary, *lines = str(error).split("\n")
    reasons = (line.strip().rpartition('": ') for line in lines)
    weights = {tensor.name for tensor in proto.graph.initializer}
    return {
        "inputs": contents.declared(v for v in proto.graph.input if v.name not in weights),
        "outputs": contents.declared(proto.graph.output),
        "before": contents.file_census(proto),
        "unsupported": [{"node": node + end[:1], "reason": why} for node, end, why in reasons],
        "notes": [summary],
    }


def _measured(model: Model, arguments: argparse.Namespace) -> dict[str, Any]:
    """What depends on the inputs' shapes."""
    try:
        inputs = feeds.gather(model, arguments)
        report: dict[str, Any] = {"flops": timing.flops(model, inputs)}
        report["measured_at"] = contents.free_shapes(model.inputs, inputs)
    except InputError as error:
        if arguments.memory or arguments.input or arguments.dim or arguments.shape:
            raise
        return {"notes": [*f"It was not run: {error}".split("\n")]}
    if arguments.memory or arguments.html:
        report["memory"] = contents.memory(model.memory_plan(inputs))
    if arguments.html:
        with progress("Profiling", animate=False):
            report["profile"], _ = timing.profile(model, inputs, _PROFILED_RUNS)
    return report


def _described(arguments: argparse.Namespace) -> dict[str, Any]:
    try:
        model = loading.load_model(arguments)
    except UnsupportedError as error:
        if "nodes cannot run" not in str(error).partition("\n")[0]:
            raise
        return _refused(_file(arguments), error)
    lowered = model._core.graph()
    report = {
        "inputs": contents.specs(model.inputs),
        "outputs": contents.specs(model.outputs),
        "before": contents.file_census(_file(arguments)),
        "after": contents.graph_census(lowered),
        "precision": model.precision,
        "layer_precisions": model.layer_precisions,
        "unsupported": [{"node": p.node, "reason": p.reason} for p in model.placement if p.reason],
    }
    if arguments.allowlist or arguments.device != "cpu":
        report["allowlist"] = allowlist.build_options(allowlist.operators_for(model._compiler))
    if arguments.html:
        graphs = {"before": model._compiler.imported(), "after": lowered}
        report["graphs"] = {side: contents.drawing(graph) for side, graph in graphs.items()}
    return report | _measured(model, arguments)


def _print_memory(memory: Mapping[str, Any]) -> None:
    rows = (
        (
            buffer["value"] or f"(workspace of {buffer['node']})",
            buffer["kernel"],
            buffer["place"],
            number,
            f"{buffer['bytes']:,}",
            "" if buffer["place"] == "result" else f"{buffer['offset']:,}",
            f"{buffer['first']}-{buffer['last']}",
        )
        for number, stage in enumerate(memory["stages"], 1)
        for buffer in stage["buffers"]
    )
    print()
    print_table(("buffer", "kernel", "place", "stage", "bytes", "offset", "steps"), rows, left=3)
    print(
        f"\nThe arena has {memory['arena']:,} bytes. The lower bound is {memory['lower_bound']:,}, "
        f"or {memory['unpadded_lower_bound']:,} without padding."
    )


def _print(report: Mapping[str, Any]) -> None:
    for role in ("input", "output"):
        print_table((role, "type", "shape"), contents.value_table(report[f"{role}s"]), left=3)
        print()
    sides = [census for census in (report["before"], report["after"]) if census]
    kinds = sorted({kind for census in sides for kind in census["operators"]})
    rows = [(kind, *(census["operators"][kind] or "" for census in sides)) for kind in kinds]
    rows.append(("all nodes", *(census["nodes"] for census in sides)))
    print_table(("operator", "in the file", "optimized")[: 1 + len(sides)], rows)
    print(f"\nParameters: {report['before']['parameters']:,}")
    if report["flops"] is not None:
        sizes = printable(report["measured_at"])
        print(f"FLOPs: {report['flops']:,}" + f" at {sizes}" * bool(sizes))
    if report.get("precision"):
        wider = len(report["layer_precisions"])
        print(f"Precision: {report['precision']}" + f", with {wider} kept wider" * bool(wider))
    for text in report["notes"]:
        print(printable(text))
    if report["unsupported"]:
        print()
        header = (f"cannot run on {report['device']}", "reason")
        print_table(header, (row.values() for row in report["unsupported"]), left=2)
    elif report["after"]:
        print(f"Every node runs on {report['device']}.")
    for option, names in report.get("allowlist", {}).items():
        print(f"\n-D{option}={','.join(names)}")


def main(arguments: argparse.Namespace) -> int:
    report = {"model": arguments.model, "device": arguments.device, "after": None, "flops": None}
    report |= {"notes": []} | _described(arguments)
    if arguments.html:
        tables = {role: contents.value_table(report[role]) for role in ("inputs", "outputs")}
        with replacing(arguments.html) as file:
            file.write(page.render(report | tables).encode())
        note(f"Saved {arguments.html}")
    if arguments.json:
        print_json(report)
        return 0
    _print(report)
    if arguments.memory and "memory" in report:
        _print_memory(report["memory"])
    return 0
