"""From a pure graph of ATen operators to ours, by the tables of PyTorch's ONNX exporter.

`torch.onnx.export` itself would trace again, and could assume more of the shapes than TorchDynamo
checks. So this calls the exporter's last stage, which is private.
"""

import functools
import operator
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnxscript import version_converter
from torch.onnx._internal.exporter import (
    _constants,
    _core,
    _dispatching,
    _errors,
    _fx_passes,
    _ir_passes,
    _registration,
)

from graphkiln._core import Graph, Source
from graphkiln.errors import ModelError, UnsupportedError
from graphkiln.pytorch import corrections

_aten = torch.ops.aten
_OPSET = 23  # the first with Attention
_REMEDY = "leave that code to PyTorch, with @torch.compiler.disable"


class Port(NamedTuple):
    """An argument or a result, as it crosses between PyTorch and the graph."""

    name: str
    # Its axes in their order in memory, if that is not the usual one. The graph has them so.
    order: tuple[int, ...] | None
    is_complex: bool  # The graph then has pairs of real numbers.
    device: Any  # None for Python's numbers


class Translated(NamedTuple):
    graph: Graph  # Its weights are inputs.
    inputs: dict[int, Port]  # by their places among the arguments
    weights: list[int]  # the places of those that may become constants
    outputs: list[Port]
    finish: Callable[..., Any]  # takes those, and gives what the function returns


@functools.cache
def registry() -> Any:
    logger = _registration.logger  # It warns of each operator of an absent torchvision.
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return _registration.ONNXRegistry.from_torchlib(_OPSET)
    finally:
        logger.disabled = was_disabled


def translate(module: torch.fx.GraphModule, weights: set[int]) -> Translated:
    graph = module.graph
    _fx_passes.remove_assertion_nodes(module)
    _fx_passes.insert_type_promotion_nodes(module)
    arguments = graph.find_nodes(op="placeholder")
    _read_sizes_from_tensors(graph, arguments)
    finish = _split_off_views(graph)
    graph.eliminate_dead_code()
    inputs = {place: _input(graph, node) for place, node in enumerate(arguments) if node.users}
    for node in arguments:
        if not node.users:
            graph.erase_node(node)
    end = graph.output_node()
    outputs = [_port(f"output_{i}", node.meta["val"]) for i, node in enumerate(end.args[0])]
    end.args = (tuple(map(functools.partial(_in_memory_order, graph), end.args[0], outputs)),)

    imported = _imported(module, [*inputs.values()], outputs) if outputs else Graph()
    fixed = [place for place in inputs if place in weights and _has_fixed_shape(arguments[place])]
    return Translated(imported, inputs, fixed, outputs, finish)


def _imported(module: torch.fx.GraphModule, inputs: list[Port], outputs: list[Port]) -> Graph:
    model = ir.Model(ir.Graph([], [], nodes=[], name="main"), ir_version=_constants.ONNX_IR_VERSION)
    with corrections.unrounded_numbers():
        _translate_into(model.graph, module, model)
    for port, value in zip(inputs, model.graph.inputs, strict=True):
        value.name = port.name  # An operator that returns its operand has renamed it.
    for place, (port, value) in enumerate(zip(outputs, [*model.graph.outputs], strict=True)):
        # This gives each a name of its own, and the type that PyTorch expects.
        model.graph.append(cast := ir.node("Cast", [value], {"to": int(value.dtype)}))
        model.graph.outputs[place] = cast.outputs[0]
        cast.outputs[0].name = port.name
    model.opset_imports[""] = _constants.TORCHLIB_OPSET
    _ir_passes.add_opset_imports(model)
    version_converter.convert_version(model, _OPSET)  # It also drops unused nodes.
    try:
        return Source.of(ir.to_proto(model).SerializeToString()).graph()
    except (ModelError, UnsupportedError) as error:
        raise UnsupportedError(f"PyTorch's ONNX form does not load: {error}; {_REMEDY}") from None


def _has_fixed_shape(node: torch.fx.Node) -> bool:
    value = node.meta["val"]
    return isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape)


def _read_sizes_from_tensors(graph: torch.fx.Graph, arguments: list[torch.fx.Node]) -> None:
    """TorchDynamo passes free sizes as numbers, which would hide from us that they are shapes."""
    axes = {
        size.node.expr: (node, axis)
        for node in reversed(arguments)
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    for node in arguments:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and value.node.expr in axes:
            with graph.inserting_after(arguments[-1]):
                node.replace_all_uses_with(_call(graph, _aten.sym_size.int, *axes[value.node.expr]))


def _call(graph: torch.fx.Graph, op: Any, operand: torch.fx.Node, *rest: Any) -> Any:
    node = graph.call_function(op, (operand, *rest))
    node.meta["val"] = op(operand.meta["val"], *rest)
    return node


def inverse(order: tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _port(name: str, value: Any) -> Port:
    if not isinstance(value, torch.Tensor):
        return Port(name, None, False, None)
    if value.layout != torch.strided:
        raise UnsupportedError(f"Graphkiln has no tensors of layout {value.layout}; {_REMEDY}")
    strides = [s.node.hint if isinstance(s, torch.SymInt) else s for s in value.stride()]
    order = None
    if all(strides) and strides != sorted(strides, reverse=True):
        order = tuple(sorted(range(value.ndim), key=lambda axis: -strides[axis]))
    return Port(name, order, value.is_complex(), value.device)


def _input(graph: torch.fx.Graph, node: torch.fx.Node) -> Port:
    port = _port(node.name, node.meta["val"])
    if port.order:
        node.meta["val"] = node.meta["val"].permute(port.order)
        with graph.inserting_after(node):
            view = _call(graph, _aten.permute.default, node, inverse(port.order))
        node.replace_all_uses_with(view, lambda user: user is not view)
    return port


def _in_memory_order(graph: torch.fx.Graph, result: torch.fx.Node, port: Port) -> torch.fx.Node:
    if not port.order:
        return result
    with graph.inserting_before(graph.output_node()):
        return _call(graph, _aten.permute.default, result, list(port.order))


def _base(node: torch.fx.Node) -> torch.fx.Node:
    """The node that it is a view of, or itself."""
    maker = node.args[0] if node.target is operator.getitem else node
    return _base(maker.args[0]) if getattr(maker.target, "is_view", False) else node


def _split_off_views(graph: torch.fx.Graph) -> Callable[..., Any]:
    """Results that share memory must go on doing so. The graph then gives just their base.

    Returns the function that makes the earlier results from the new ones.
    """
    end, tail = graph.output_node(), torch.fx.Graph()
    sharers = Counter(map(_base, end.all_input_nodes))
    kept: list[torch.fx.Node] = []

    @functools.cache
    def in_tail(node: torch.fx.Node) -> torch.fx.Node:
        base = _base(node)
        if base is not node and base.op != "placeholder" and sharers[base] > 1:
            return tail.node_copy(node, in_tail)
        kept.append(node)
        return tail.placeholder(node.name)

    tail.output(list(torch.fx.map_arg(end.args[0], in_tail)))
    end.args = (tuple(kept),)
    finish: Callable[..., Any] = torch.fx.GraphModule(torch.nn.Module(), tail).forward
    return finish


def _translate_into(target: Any, module: torch.fx.GraphModule, model: Any) -> None:
    """The branches of `torch.cond` and the like become functions of the model."""
    branches = {}
    for name, child in module.named_children():
        body = ir.Graph([], [], nodes=[])
        domain, unique = _constants.LOCAL_FUNCTION_DOMAIN, f"{target.name}_{name}"
        branches[name] = function = ir.Function(domain, unique, graph=body, attributes=())
        model.functions[function.identifier()] = function
        _translate_into(function, child, model)
    for node in module.graph.nodes:
        node.meta.setdefault("nn_module_stack", {})  # The exporter would warn for each node.
        if node.op == "get_attr" and node.target not in branches:
            node.meta["val"] = getattr(module, node.target)  # in place of one without data
        elif node.op == "call_function":
            _check(node)
    try:
        _core._translate_fx_graph(
            module.graph,
            model,
            graph_like=target,
            owned_graphs=branches,
            lower="at_conversion",
            registry=registry(),
        )
    except _errors.ConversionError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        failed = str(error).partition(". See")[0]
        raise UnsupportedError(
            f"PyTorch's ONNX exporter says: {failed}: {cause}; {_REMEDY}"
        ) from None


def _check(node: torch.fx.Node) -> None:
    if node.target is operator.getitem or _core._is_onnx_op(node.target):
        return
    is_known = _dispatching.dispatch(node, registry())[0] is not None
    if problem := corrections.problem(node) if is_known else "has no form in ONNX":
        place = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
        where = f", at {':'.join(place[-1])}," if place else ""
        raise UnsupportedError(f"{node.target}{where} {problem}; {_REMEDY}")
