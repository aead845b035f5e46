"""InfiniTensor's ONNX front end."""

import warnings
from collections.abc import Sequence

from onnx import ModelProto

from graphkiln.compat.infinitensor.importer import check_complete, import_model
from graphkiln.compat.infinitensor.tensors import ArgumentError, Tensor
from graphkiln.errors import Error
from pyinfinitensor import backend

__all__ = ["OnnxStub", "backend", "from_onnx"]


class OnnxStub:
    """A model with a tensor for each of its values. Free dimensions are 1 until `set_input`."""

    def __init__(
        self,
        model: ModelProto,
        runtime: backend.Runtime,
        use_naive_allocator: bool = False,
        matmul_compute_type: str = "default",
    ) -> None:
        # `matmul_compute_type` allows a lower precision, which Graphkiln does not take up.
        self.use_naive_allocator = use_naive_allocator
        self.handler = backend.GraphHandler(runtime)
        self.tensors = import_model(model, self.handler)
        graph = model.graph
        weights = {weight.name: weight for weight in graph.initializer}
        self.inputs = {v.name: self.tensors[v.name] for v in graph.input if v.name not in weights}
        self.outputs = {v.name: self.tensors[v.name] for v in graph.output}
        self.initializer = {self.tensors[name].fuid(): proto for name, proto in weights.items()}
        self.tensor_node_map = {name: node.name for node in graph.node for name in node.output}
        try:
            self.handler.shape_infer()
        except Error as error:
            check_complete(model)
            # InfiniTensor imports graphs whose operators or types it has no kernels for, and a
            # model may well be invalid until `set_input` gives it real sizes.
            warnings.warn(f"the model cannot run as it stands: {error}", stacklevel=2)

    def init(self) -> None:
        self.handler.data_malloc(self.use_naive_allocator)

    def optimize(self) -> None:
        self.handler.optimize()

    def tune(self) -> None:
        self.handler.tune()

    def run(self) -> None:
        self.handler.run()

    def run_with_graph(self) -> None:
        self.handler.run_with_graph()

    run_with_cudagraph = run_with_graph

    def get_perf_time(self) -> float:
        return self.handler.get_perf_time()

    def set_input(self, inputShapes: Sequence[Sequence[int]]) -> None:
        if len(inputShapes) != len(self.inputs):
            raise ArgumentError(
                f"set_input takes a shape per input: expected {len(self.inputs)}, "
                f"got {len(inputShapes)}"
            )
        for tensor, shape in zip(self.inputs.values(), inputShapes, strict=True):
            self.handler.change_shape(shape, tensor.fuid())
        self.handler.shape_infer()

    def getShape(self, name: str) -> list[int]:
        if name not in self.tensors:
            raise ArgumentError(f"the model has no tensor {name!r}")
        return self.tensors[name].shape()

    def to_onnx(self, name: str) -> ModelProto:
        return self.handler.to_onnx(name)

    def clone_KV(self, tensor: Tensor) -> Tensor:
        return self.handler.clone_KV(tensor)

    def free_heap(self) -> None:
        self.handler.free_heap()

    def trim_memory(self) -> None:
        self.handler.trim_memory()


def from_onnx(
    model: ModelProto, runtime: backend.Runtime
) -> tuple[dict[str, Tensor], dict[str, Tensor], backend.GraphHandler]:
    stub = OnnxStub(model, runtime)
    return stub.inputs, stub.outputs, stub.handler
