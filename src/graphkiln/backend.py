"""Graphkiln behind onnx's backend API.

    outputs = graphkiln.backend.prepare(model).run([x])

Keyword arguments of `prepare` that `graphkiln.load` knows are passed on to it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.loading import load
from graphkiln.model import Model

_LOAD_OPTIONS = ("threads", "optimize", "precision")


class PreparedModel(base.BackendRep):
    """A loaded model that takes its inputs by position."""

    def __init__(self, model: Model, positional: list[str]) -> None:
        self.model = model
        self._positional = positional
        self._results = base.namedtupledict("Outputs", list(model.outputs))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Runs on a dict by name, one array, or a list of the inputs that have no initializer."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) > len(self._positional):
                raise InputError(
                    f"the model takes {len(self._positional)} inputs, but is given {len(values)}"
                )
            inputs = dict(zip(self._positional, values, strict=False))
        return self._results(*self.model.run(inputs).values())


class Backend(base.Backend):
    """The class that onnx's test runner takes."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0].upper() == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not isinstance(model, onnx.ModelProto):
            raise InputError(f"the backend API takes a ModelProto, not {type(model).__name__}")
        if not cls.supports_device(device):
            raise UnsupportedError(f'the backend API runs on "CPU", not on {device!r}')
        loaded = load(model, **{key: kwargs[key] for key in _LOAD_OPTIONS if key in kwargs})
        weights = {tensor.name for tensor in model.graph.initializer}
        return PreparedModel(loaded, [name for name in loaded.inputs if name not in weights])

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, in the meaning of `opset_version` or else of the newest opset."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=False))
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [_declared(name, value) for name, value in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        versions = {"": onnx.defs.onnx_opset_version()}
        versions["ai.onnx.ml"] = onnx.defs.onnx_ml_opset_version()
        version = kwargs.get("opset_version", versions.get(node.domain, 1))
        opset = onnx.helper.make_opsetid(node.domain, version)
        model = onnx.helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(inputs)


def _declared(name: str, value: object) -> onnx.ValueInfoProto:
    if not isinstance(value, np.ndarray | np.generic):
        return onnx.ValueInfoProto(name=name)
    code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_value_info(name, code, value.shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
