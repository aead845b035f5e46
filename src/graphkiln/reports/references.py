"""Engines to compare with, which can compute any part of a model from given operands."""

import collections
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from graphkiln import Model
from graphkiln._core import Graph, Value
from graphkiln.errors import UnsupportedError
from graphkiln.loading import from_graph, opened_source
from graphkiln.reports import contents

if TYPE_CHECKING:
    import onnx

Values: TypeAlias = Mapping[str, Any]


class Reference(Protocol):
    # The results that it can compute or be given.
    names: Collection[str]

    def compute(self, names: Sequence[str], feeds: Values, operands: Values) -> Values:
        """The results of these names. Nodes read `operands` in place of the results so named."""


def named(graph: Graph) -> dict[str, Value]:
    """The results that a name identifies, in running order, and then any other outputs."""
    values = [value for node in graph.nodes for value in node.outputs if value.name]
    counts = collections.Counter(value.name for value in values)
    outputs = zip((name for name, *_ in graph.signature()[1]), graph.outputs, strict=True)
    return {value.name: value for value in values if counts[value.name] == 1} | dict(outputs)


def cut(
    graph: Graph, names: Sequence[str], feeds: Values, operands: Values
) -> tuple[Graph, Values]:
    """The part of a graph that `Reference.compute` runs, and its feeds."""
    part, feeds = graph.copy(), dict(feeds)
    values = named(part)
    taken = {name for name, *_ in part.signature()[0]}
    for name, array in operands.items():
        value, alias = values[name], f"{name}'"
        while alias in taken:
            alias += "'"
        taken.add(alias)
        feeds[alias] = array
        part.replace(value, part.add_input(alias, array.dtype, array.shape))
    part.set_outputs({name: values[name] for name in names})
    part.tidy()
    return part, feeds


class Graphkiln:
    """The same source on `device`, without the model's own rules."""

    def __init__(self, model: Model, device: str = "cpu", optimize: bool = False) -> None:
        self._graph = model._compiler.imported()
        self._options = device, model._core.threads(), optimize
        self.is_unoptimized = device == "cpu" and not optimize
        self.names: Collection[str] = named(self._graph).keys()

    def compute(self, names: Sequence[str], feeds: Values, operands: Values) -> Values:
        part, feeds = cut(self._graph, names, feeds, operands)
        return from_graph(part, *self._options).run(feeds)


def _readers(nodes: Iterable["onnx.NodeProto"]) -> Iterator["onnx.NodeProto"]:
    """The nodes and those of their bodies, which read outer values by name."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _readers(attribute.g.node)


class OnnxRuntime:
    """ONNX Runtime with its optimizer off."""

    def __init__(self, path: Path) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime
        except ImportError:
            raise UnsupportedError("to compare with it, run: pip install onnxruntime") from None
        self._session_type = onnxruntime.InferenceSession
        options = self._options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(path.absolute().parent))
        with opened_source(path) as source:
            self._proto = contents.message(source)
        nodes = self._proto.graph.node
        self._makers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
        self.names: Collection[str] = self._makers.keys()

    def _cut(self, names: Sequence[str], feeds: Values, operands: Values) -> tuple[bytes, Values]:
        import onnx

        whole, places, reads, pending = self._proto.graph, set(), set(names), list(names)
        while pending:
            place = self._makers.get(pending.pop())
            if place is not None and place not in places:
                places.add(place)
                new = {name for node in _readers([whole.node[place]]) for name in node.input}
                reads |= new
                pending += new - operands.keys()
        nodes = [whole.node[place] for place in sorted(places)]
        part = onnx.helper.make_model(
            onnx.helper.make_graph(
                nodes,
                "part",
                [value for value in whole.input if value.name in reads],
                [onnx.ValueInfoProto(name=name) for name in names],
                [tensor for tensor in whole.initializer if tensor.name in reads],
                sparse_initializer=whole.sparse_initializer,
            ),
            ir_version=self._proto.ir_version,
            opset_imports=self._proto.opset_import,
            functions=self._proto.functions,
        )
        aliases = {name: f"{name} as given" for name in operands}
        for node in _readers(part.graph.node):
            node.input[:] = [aliases.get(name, name) for name in node.input]
        for name, array in operands.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            part.graph.input.append(
                onnx.helper.make_tensor_value_info(aliases[name], kind, array.shape)
            )
        given = {name: value for name, value in feeds.items() if name in reads}
        return part.SerializeToString(), given | {aliases[n]: a for n, a in operands.items()}

    def compute(self, names: Sequence[str], feeds: Values, operands: Values) -> Values:
        try:
            if operands or set(names) != {value.name for value in self._proto.graph.output}:
                source, feeds = self._cut(names, feeds, operands)
            else:
                source = self._proto.SerializeToString()  # The file may be text.
            session = self._session_type(source, self._options, ["CPUExecutionProvider"])
            return dict(zip(names, session.run(list(names), dict(feeds)), strict=True))
        except Exception as failure:  # Its errors share no base class.
            raise UnsupportedError(f"ONNX Runtime cannot run the model: {failure}") from None
