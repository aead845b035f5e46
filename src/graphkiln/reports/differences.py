"""Compares a model with a reference, and traces a difference to a node and a rule."""

import bisect
import collections
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from graphkiln import Model, _core
from graphkiln._core import Graph, Value
from graphkiln.benchmark.accuracy import error
from graphkiln.devices import open_device
from graphkiln.errors import Error, UnsupportedError
from graphkiln.loading import from_graph

Values: TypeAlias = Mapping[str, Any]
# Computes the values of these names, which may be any of the imported graph's.
Reference: TypeAlias = Callable[[Sequence[str], Values], Values]

_FIRST_BATCH, _LARGEST_BATCH = 32, 512


def _named(graph: Graph) -> dict[str, Value]:
    """The results that a name identifies, in running order."""
    values = [value for node in graph.nodes for value in node.outputs if value.name]
    counts = collections.Counter(value.name for value in values)
    return {value.name: value for value in values if counts[value.name] == 1}


def _exposing(graph: Graph, names: Sequence[str]) -> Graph:
    copy = graph.copy()
    outputs = zip((name for name, *_ in copy.signature()[1]), copy.outputs, strict=True)
    values = _named(copy) | dict(outputs)
    copy.set_outputs({name: values[name] for name in names})
    return copy


def graphkiln_reference(model: Model, device: str, optimize: bool) -> Reference:
    """The same source on `device`, without the model's own rules."""
    graph, threads = model._compiler.imported(), model._core.threads()

    def compute(names: Sequence[str], feeds: Values) -> Values:
        return from_graph(_exposing(graph, names), device, threads, optimize).run(feeds)

    return compute


def onnxruntime_reference(path: Path) -> Reference:
    """ONNX Runtime with its optimizer off."""
    import onnx

    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise UnsupportedError("to compare with it, run: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(path.absolute().parent))

    def compute(names: Sequence[str], feeds: Values) -> Values:
        try:
            proto = onnx.load_model(path, "protobuf", load_external_data=False)
            inner = sorted(set(names) - {value.name for value in proto.graph.output})
            made = {name for node in proto.graph.node for name in node.output}
            proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in inner if n in made)
            known = [name for name in names if name in made or name not in inner]
            source = proto.SerializeToString() if inner else str(path)
            session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
            return dict(zip(known, session.run(known, dict(feeds)), strict=False))
        except Exception as failure:  # Its errors share no base class.
            raise UnsupportedError(f"ONNX Runtime cannot run the model: {failure}") from None

    return compute


def _first_node(
    model: Model, reference: Reference, feeds: Values, tolerance: float
) -> dict[str, Any] | None:
    """On the CPU this reads the lowered graph, so that looking undoes no fusion."""
    on_cpu, threads = model._device == "cpu", model._core.threads()
    graph = model._core.graph() if on_cpu else model._compiler.simplified()
    values, original = _named(graph), _named(model._compiler.imported())
    pending, size = [name for name in values if name in original], _FIRST_BATCH
    while pending:
        names, pending = pending[:size], pending[size:]
        size = min(2 * size, _LARGEST_BATCH)
        exposed = _exposing(graph, names)
        if on_cpu:
            core = _core.compile(
                exposed,
                threads,
                model._compiler.options.optimize,
                None,
                [],
                lower=False,
                planners=model._compiler.options.planners,
            )
            probe = Model(model._compiler, core=core)
        else:
            probe = from_graph(
                exposed,
                model._device,
                threads,
                optimize=False,
                fallback="cpu",
                precision=model._compiler.options.precision,
            )
        actual, expected = probe.run(feeds), reference(names, feeds)
        for name in expected:
            node, distance = values[name].producer, error(actual[name], expected[name])
            if node and distance > tolerance:
                return {"node": node.origin, "value": name, "error": distance, "made_by": node.rule}
    return None


def _responsible_rule(model: Model, agrees: Callable[[Model], bool]) -> str | None:
    """Switches the rules on one after another, and bisects for the first that breaks agreement."""
    options, device = model._compiler.options, model._device
    rules = [name for name in options.names() if name not in options.disabled]

    def differs_with(count: int) -> bool:
        trial = model._compiler.with_options(disabled=(*options.disabled, *rules[count:]))
        try:
            opened = None if device == "cpu" else open_device(device, True, options.precision)
            return not agrees(Model(trial, device, opened))
        except Error:
            return True

    if not options.optimize or differs_with(0):
        return None
    return rules[bisect.bisect_left(range(1, len(rules)), True, key=differs_with)]


def compare(model: Model, reference: Reference, feeds: Values, tolerance: float) -> dict[str, Any]:
    """Each output's error, and where a difference begins. `rule` is None if no rule causes it."""
    actual, expected = model.run(feeds), reference(list(model.outputs), feeds)

    def errors(results: Values) -> dict[str, float]:
        return {name: error(results[name], expected[name]) for name in expected}

    def within(results: Values) -> bool:
        return max(errors(results).values(), default=0) <= tolerance

    report = {"agrees": within(actual), "tolerance": tolerance, "errors": errors(actual)}
    if not report["agrees"]:
        report["first"] = _first_node(model, reference, feeds, tolerance)
        report["rule"] = _responsible_rule(model, lambda trial: within(trial.run(feeds)))
    return report
