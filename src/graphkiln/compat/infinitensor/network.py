"""A graph of ONNX nodes and mutable tensors, which is compiled to a `Model` when it first runs."""

import copy
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from graphkiln import Model, _core
from graphkiln.compat.infinitensor import dialect
from graphkiln.compat.infinitensor.runtimes import Runtime
from graphkiln.compat.infinitensor.tensors import (
    ArgumentError,
    Operator,
    Role,
    Tensor,
    checked_shape,
)
from graphkiln.errors import Error
from graphkiln.loading import from_graph

# Larger weights cannot decide a shape, so they bypass Protocol Buffers and its 2 GB limit.
_LARGEST_INLINE = 1024
_MOST_NODES_NAMED = 5


def _imported(model: onnx.ModelProto) -> _core.Graph:
    return _core.Source.of(model.SerializeToString()).graph()


class Network:
    """The part of `GraphHandler` that keeps and runs the graph."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.header = onnx.ModelProto(ir_version=10)
        self.header.opset_import.add(domain="", version=dialect.OPSET)
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: dict[str, Tensor] = {}
        self.has_run = False
        self._model: Model | None = None
        self._feeds: dict[str, Any] = {}
        self._caches: dict[str, str] = {}
        self._resized: set[str] = set()
        self._shapes_are_current = False
        self._is_optimized = False
        self._milliseconds = 0.0

    def add_tensor(self, role: Role, name: str = "") -> Tensor:
        tensor = Tensor(self, name, role)
        self.tensors[tensor.name] = tensor
        return tensor

    def add_node(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        self._caches |= dialect.updated(node)
        self.drop_model()

    def drop_model(self) -> None:
        self._model = None
        self.runtime.compiled.discard(self)

    def _message(
        self,
        nodes: Iterable[onnx.NodeProto],
        operands: Iterable[Tensor],
        outputs: Iterable[str],
        free: Iterable[str] = (),
    ) -> onnx.ModelProto:
        """A model in which large weights are inputs, and the inputs in `free` have any size."""
        model, free = copy.deepcopy(self.header), set(free)
        for node in nodes:
            dialect.add_node(model, node)
        for tensor in operands:
            if self._is_constant(tensor) and tensor.array().size <= _LARGEST_INLINE:
                model.graph.initializer.append(numpy_helper.from_array(tensor.array(), tensor.name))
                continue
            dims = [None if tensor.name in free else size for size in tensor.shape()]
            model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.code, dims))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return model

    def _is_constant(self, tensor: Tensor) -> bool:
        return tensor.role == "weight" and tensor.name not in self._caches.values()

    def _leaves(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors.values() if tensor.role != "result"]

    def _outputs(self) -> list[str]:
        """Those that are marked, or else the results that nothing reads."""
        read = {name for node in self.nodes for name in node.input}
        tensors = self.tensors.values()
        marked = [tensor.name for tensor in tensors if tensor.is_output]
        return marked or [t.name for t in tensors if t.role == "result" and t.name not in read]

    def infer(self, nodes: Sequence[onnx.NodeProto], operands: Iterable[Tensor]) -> None:
        """Gives the nodes' results the types and shapes that the engine infers."""
        names = [name for node in nodes for name in node.output if name]
        graph = _imported(self._message(nodes, operands, names))
        for name, value in zip(names, graph.outputs, strict=True):
            tensor = self.tensors[name]
            is_known = value.shape is not None and all(isinstance(n, int) for n in value.shape)
            tensor.code, tensor.data = value.codes[0], None
            tensor.dims = list(value.shape) if is_known else None

    def shape_infer(self) -> None:
        if self.nodes and not self._shapes_are_current:
            self.infer(self.nodes, self._leaves())
        self._shapes_are_current = True

    def change_shape(self, shape: Sequence[int], tensorId: int) -> None:
        tensor = next((t for t in self._leaves() if t.fuid() == tensorId), None)
        if tensor is None:
            raise ArgumentError(f"no input or weight has the fuid {tensorId}")
        if (dims := checked_shape(shape)) == tensor.shape():
            return
        # From now on this input has free sizes, so that further changes compile nothing.
        if tensor.name not in self._resized or len(dims) != len(tensor.shape()):
            self.drop_model()
        if tensor.role == "input":
            self._resized.add(tensor.name)
        tensor.dims, tensor.data = dims, None
        self._shapes_are_current = self.has_run = False
        self._forget_results()

    def _forget_results(self) -> None:
        for tensor in self.tensors.values():
            if tensor.role == "result":
                tensor.data = None

    def _compiled(self, outputs: Iterable[str], device: str, free: Iterable[str]) -> Model:
        graph = _imported(self._message(self.nodes, self._leaves(), outputs, free))
        weights = [value for value in graph.inputs if self._is_constant(self.tensors[value.name])]
        for value in weights:
            graph.replace(value, graph.constant(self.tensors[value.name].array(), value.name))
        for value in weights:
            graph.remove_input(value)
        if device == "cpu":
            return from_graph(graph)
        # InfiniTensor's interface has no way to ask for a fallback.
        model = from_graph(graph, device, fallback="cpu")
        if moved := [f"\n  {p.node}: {p.reason}" for p in model.placement if p.reason]:
            count = f"the CPU runs {len(moved)} of {len(model.placement)} nodes for {device}:"
            warnings.warn("".join([count, *moved[:_MOST_NODES_NAMED]]), stacklevel=2)
        return model

    def _current_feeds(self, model: Model) -> dict[str, Any]:
        return {name: self.tensors[name].array() for name in model.inputs}

    def _ready(self) -> Model:
        if self._model is None:
            sent = (node.output[0] for node in self.nodes if node.op_type == "Send")
            outputs = dict.fromkeys([*self._outputs(), *self._caches, *sent])
            self._model = self._compiled(outputs, self.runtime.device, self._resized)
            self.runtime.compiled.add(self)
            self.runtime.compilations += 1
        return self._model

    def run(self) -> None:
        model = self._ready()
        self._feeds = self._current_feeds(model)
        start = time.perf_counter()
        results = model.run(self._feeds)
        self._milliseconds = 1000 * (time.perf_counter() - start)
        self._forget_results()
        for name, array in results.items():
            self.tensors[self._caches.get(name, name)].hold(array)
        self.has_run = True

    # The engine records and replays device graphs by itself.
    run_with_graph = run_with_cudagraph = run

    def tune(self) -> None:
        """Times the CPU kernels' choices at the current shapes, keeps the best, and runs."""
        if self.runtime.device == "cpu":
            from graphkiln import search

            model = self._ready()
            self._model, _ = search.tune(model, self._current_feeds(model))
        self.run()

    def compute(self, tensor: Tensor) -> None:
        """Runs again for a value that the last run did not keep."""
        model = self._compiled([tensor.name], self.runtime.device, ())
        feeds = self._current_feeds(model) | (self._feeds if self.has_run else {})
        feeds = {name: feeds[name] for name in model.inputs}
        tensor.hold(model.run(feeds)[tensor.name])

    def get_perf_time(self) -> float:
        """The milliseconds that the last run took."""
        if not self.has_run:
            self.run()
        return self._milliseconds

    def optimize(self) -> None:
        """Runs are always optimized. After this, so are exports."""
        self._is_optimized = True

    def to_onnx(self, name: str) -> onnx.ModelProto:
        outputs = self._outputs()
        model = self._message(self.nodes, self._leaves(), ())
        if self._is_optimized or any(f.domain == dialect.DOMAIN for f in model.functions):
            model = self._compiled([*outputs, *self._caches], "cpu", ()).to_onnx()
        else:
            for index, value in reversed(list(enumerate(model.graph.input))):
                if self._is_constant(tensor := self.tensors[value.name]):
                    model.graph.initializer.append(
                        numpy_helper.from_array(tensor.array(), value.name)
                    )
                    del model.graph.input[index]
            for tensor in (self.tensors[output] for output in outputs):
                info = helper.make_tensor_value_info(tensor.name, tensor.dtype(), tensor.shape())
                model.graph.output.append(info)
        model.graph.name = name
        return model

    def operators(self) -> list[Operator]:
        return [Operator(self, node) for node in self.nodes]

    def topo_sort(self) -> bool:
        """Orders the nodes so that each follows those it reads. False if there is a cycle."""
        try:
            self.nodes = in_running_order(self.nodes, (leaf.name for leaf in self._leaves()))
        except Error:
            return False
        return True

    def data_malloc(self, useNaiveAllocator: bool = False, memPoolSize: int = 0) -> None:
        """Memory is planned at the first run with each shape, so this only checks the shapes."""
        self.shape_infer()

    def trim_memory(self) -> None:
        if self._model is not None:
            self._model.trim()

    # A clone is freed with its last reference.
    free_heap = trim_memory

    def clone_KV(self, tensor: Tensor) -> Tensor:
        clone = Tensor(self, "", "input")
        clone.hold(tensor.copyout_numpy())
        return clone

    def getDims(self, tensor: Tensor) -> list[int]:
        return tensor.shape()


def in_running_order(nodes: Iterable[onnx.NodeProto], given: Iterable[str]) -> list[onnx.NodeProto]:
    """Moves a node only if it comes before one whose result it reads."""
    known = {"", *given}
    ordered: list[onnx.NodeProto] = []
    waiting: dict[str, list[onnx.NodeProto]] = {}
    for first in nodes:
        ready = [first]
        while ready:
            node = ready.pop()
            if missing := next((name for name in node.input if name not in known), None):
                waiting.setdefault(missing, []).append(node)
                continue
            ordered.append(node)
            known.update(node.output)
            ready += (later for name in node.output for later in waiting.pop(name, ()))
    if waiting:
        stuck = (f"{n.op_type} {n.name!r} is missing {x!r}" for x in waiting for n in waiting[x])
        raise ArgumentError(f"the graph has a cycle or an undefined value: {'; '.join(stuck)}")
    return ordered
