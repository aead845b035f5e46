"""GraphHandler: InfiniTensor's calls that add operators, each stated as ONNX nodes.

The arguments are positional there. `y` is the tensor to put the result in, or None for a new one.
"""

import enum
from collections.abc import Sequence
from functools import partialmethod
from typing import Any, TypeAlias

import numpy as np
from onnx import helper

from graphkiln._base import convert
from graphkiln.compat.infinitensor.network import Network
from graphkiln.compat.infinitensor.tensors import ArgumentError, Tensor, checked_shape
from graphkiln.errors import Error

Maybe: TypeAlias = Tensor | None
Ints: TypeAlias = Sequence[int]


class ActType(enum.Enum):
    Linear = 0
    Relu = 1
    LeakyRelu = 2
    Sigmoid = 3
    Tanh = 4


def _ints(values: Ints | None) -> Any:
    return None if values is None else np.array(values, np.int64)


def _window(ph: int, pw: int, sh: int, sw: int, dh: int, dw: int) -> dict[str, Any]:
    return {"pads": [ph, pw, ph, pw], "strides": [sh, sw], "dilations": [dh, dw]}


class GraphHandler(Network):
    """Builds a graph an operator at a time, and runs it."""

    def tensor(self, dims: Ints, dtype: int) -> Tensor:
        shape = checked_shape(dims)
        if dtype not in range(1, convert.SEQUENCE):
            raise ArgumentError(f"{dtype!r} is not the number of an ONNX element type")
        tensor = self.add_tensor("input")
        tensor.dims, tensor.code = shape, dtype
        return tensor

    def _operand(self, given: Any) -> Tensor:
        if not isinstance(given, Tensor):
            constant = self.add_tensor("weight")
            constant.hold(given)
            return constant
        if self.tensors.get(given.name) is not given:
            raise ArgumentError("the tensor belongs to another graph")
        return given

    def _add_many(
        self, op_type: str, inputs: Sequence[Any], ys: Sequence[Maybe], **attributes: Any
    ) -> list[Tensor]:
        self.shape_infer()
        operands = [None if given is None else self._operand(given) for given in inputs]
        made = [self.add_tensor("result") for _ in ys]
        names = [tensor.name if tensor else "" for tensor in operands]
        node = helper.make_node(op_type, names, [tensor.name for tensor in made], **attributes)
        try:
            self.infer([node], dict.fromkeys(filter(None, operands)))
            for y, result in zip(ys, made, strict=True):
                if y and (self._operand(y).role == "result" or y in operands):
                    raise ArgumentError(f"the tensor for the result of {op_type} is in use")
                if y and (y.shape(), y.code) != (result.dims, result.code):
                    raise ArgumentError(f"{op_type} gives {_text(result)}, not {_text(y)}")
        except Error:
            for result in made:
                del self.tensors[result.name]
            raise
        for index, y in enumerate(ys):
            if y:
                del self.tensors[made[index].name]
                y.role, y.data, node.output[index], made[index] = "result", None, y.name, y
        self.add_node(node)
        if any(ys) and not self.topo_sort():
            raise ArgumentError(f"{op_type} closes a cycle")
        return made

    def _add(self, op_type: str, inputs: Sequence[Any], y: Maybe = None, **named: Any) -> Tensor:
        return self._add_many(op_type, inputs, [y], **named)[0]

    def _plain(self, op_type: str, *tensors: Maybe) -> Tensor:
        return self._add(op_type, tensors[:-1], tensors[-1])

    def _with_attribute(self, op_type: str, name: str, *arguments: Any) -> Tensor:
        *inputs, y, value = arguments
        return self._add(op_type, inputs, y, **{name: float(value) if name == "alpha" else value})

    def _with_ints(self, op_type: str, x: Tensor, y: Maybe, values: Ints) -> Tensor:
        is_absent = op_type == "Squeeze" and not values
        return self._add(op_type, [x] if is_absent else [x, _ints(values)], y)

    def _reduce(self, op_type: str, x: Tensor, y: Maybe, axes: Ints | None, keep: bool) -> Tensor:
        return self._add(op_type, [x, _ints(axes)], y, keepdims=int(keep))

    def _pool(self, op_type: str, x: Tensor, y: Maybe, *sizes: int) -> Tensor:
        kh, kw, dh, dw, ph, pw, sh, sw, ceil_mode = sizes
        window = _window(ph, pw, sh, sw, dh, dw)
        if op_type == "AveragePool":
            window["count_include_pad"] = 1
        return self._add(op_type, [x], y, kernel_shape=[kh, kw], ceil_mode=ceil_mode, **window)

    def conv(self, x: Tensor, weight: Tensor, y: Maybe, *sizes: int) -> Tensor:
        channels = [tensor.shape()[1:2] or [1] for tensor in (x, weight)]
        group = max(channels[0][0] // max(channels[1][0], 1), 1)
        return self._add("Conv", [x, weight], y, group=group, **_window(*sizes))

    def convTransposed2d(self, x: Tensor, weight: Tensor, y: Maybe, *sizes: int) -> Tensor:
        window = _window(*sizes[:6])
        return self._add("ConvTranspose", [x, weight], y, output_padding=sizes[6:], **window)

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        y: Maybe,
        transA: bool,
        transB: bool,
        bias: Maybe,
        act: ActType,
        matmul_compute_type: str = "default",
    ) -> Tensor:
        a, b = self._flipped(a) if transA else a, self._flipped(b) if transB else b
        steps = [("MatMul", [b])] + [("Add", [bias])] * (bias is not None)
        if act != ActType.Linear:
            steps.append((act.name, []))
        for op_type, others in steps:
            a = self._add(op_type, [a, *others], y if op_type == steps[-1][0] else None)
        return a

    def _flipped(self, x: Tensor) -> Tensor:
        axes = list(range(len(x.shape())))
        return self._add("Transpose", [x], perm=axes[:-2] + axes[:-3:-1])

    def batchNormalization(
        self,
        x: Tensor,
        y: Maybe,
        mean: Tensor,
        var: Tensor,
        scale: Tensor,
        bias: Tensor,
        momentum: float,
        eps: float,
        training: bool,
    ) -> Tensor:
        inputs = [x, scale, bias, mean, var]
        settings = {"epsilon": float(eps), "momentum": float(momentum)}
        return self._add("BatchNormalization", inputs, y, training_mode=int(training), **settings)

    def layerNormalization(
        self, x: Tensor, scale: Tensor, y: Maybe, bias: Maybe, eps: float, axis: int, stash: int
    ) -> Tensor:
        settings = {"epsilon": float(eps), "axis": axis, "stash_type": stash}
        return self._add("LayerNormalization", [x, scale, bias], y, **settings)

    def instanceNormalization(
        self, x: Tensor, y: Maybe, scale: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        return self._add("InstanceNormalization", [x, scale, bias], y, epsilon=float(eps))

    def lrn(self, x: Tensor, y: Maybe, alpha: float, beta: float, bias: float, size: int) -> Tensor:
        settings = {"alpha": float(alpha), "beta": float(beta), "bias": float(bias)}
        return self._add("LRN", [x], y, size=size, **settings)

    def clip(self, x: Tensor, y: Maybe, low: float | None, high: float | None) -> Tensor:
        dtype = convert.numpy_type(x.dtype())
        bounds = [None if bound is None else np.array(bound, dtype) for bound in (low, high)]
        return self._add("Clip", [x, *bounds], y)

    def where(self, chosen: Tensor, other: Tensor, condition: Tensor, y: Maybe) -> Tensor:
        return self._add("Where", [self._add("Cast", [condition], to=9), chosen, other], y)

    def concat(self, parts: Sequence[Tensor], y: Maybe, axis: int) -> Tensor:
        return self._add("Concat", parts, y, axis=axis)

    def split(
        self, x: Tensor, ys: Sequence[Tensor] | None, axis: int, parts: int | Ints
    ) -> list[Tensor]:
        """`parts` is their number, or the ratio of their sizes."""
        shape, ratio = x.shape(), [1] * parts if isinstance(parts, int) else parts
        if not -len(shape) <= axis < len(shape) or sum(ratio) <= 0:
            raise ArgumentError(f"cannot split axis {axis} of {tuple(shape)} into {parts}")
        sizes = [shape[axis] // sum(ratio) * share for share in ratio]
        return self._add_many("Split", [x, _ints(sizes)], ys or [None] * len(sizes), axis=axis)

    def slice(
        self, x: Tensor, y: Maybe, starts: Ints, ends: Ints, axes: Ints | None, steps: Ints | None
    ) -> Tensor:
        return self._add("Slice", [x, *map(_ints, (starts, ends, axes, steps))], y)

    def pad(self, x: Tensor, y: Maybe, pads: Ints, axes: Ints | None) -> Tensor:
        return self._add("Pad", [x, _ints(pads), None, _ints(axes)], y)

    def depthToSpace(self, x: Tensor, y: Maybe, blocksize: int, mode: str) -> Tensor:
        return self._add("DepthToSpace", [x], y, blocksize=blocksize, mode=mode)

    def resize(self, x: Tensor, y: Maybe, axes: Ints | None, *arguments: Any) -> Tensor:
        # Three tensors come first, which the three lists repeat.
        sizes, scales, roi, mode, policy, nearest, transformation = arguments[3:]
        given = ((roi, np.float32), (scales, np.float32), (sizes, np.int64))
        return self._add(
            "Resize",
            [x, *(np.array(values, dtype) if values else None for values, dtype in given)],
            y,
            axes=axes or None,
            mode=mode,
            keep_aspect_ratio_policy=policy if sizes else None,
            nearest_mode=nearest,
            coordinate_transformation_mode=transformation,
        )

    def allGather(self, x: Tensor, ys: Sequence[Tensor] | None, ranks: int) -> list[Tensor]:
        return self._add_many("AllGather", [x], ys or [None] * ranks)

    def send(self, x: Tensor, source: int, destination: int, y: Maybe) -> Tensor:
        return self._add("Send", [x], source=source, destination=destination)

    def recv(
        self, y: Maybe, source: int, destination: int, dims: Ints, dtype: int, x: Maybe
    ) -> Tensor:
        return self._add(
            "Recv", [], y, source=source, destination=destination, shape=dims, dataType=dtype
        )

    abs = partialmethod(_plain, "Abs")
    add = partialmethod(_plain, "Add")
    attentionKVCache = partialmethod(_plain, "AttentionKVCache")
    div = partialmethod(_plain, "Div")
    erf = partialmethod(_plain, "Erf")
    gelu = partialmethod(_plain, "Gelu")
    hardSigmoid = partialmethod(_plain, "HardSigmoid")
    hardSwish = partialmethod(_plain, "HardSwish")
    identity = partialmethod(_plain, "Identity")
    max = partialmethod(_plain, "Max")
    min = partialmethod(_plain, "Min")
    mul = partialmethod(_plain, "Mul")
    neg = partialmethod(_plain, "Neg")
    pow = partialmethod(_plain, "Pow")
    pRelu = partialmethod(_plain, "PRelu")
    relu = partialmethod(_plain, "Relu")
    RMSNorm = partialmethod(_plain, "RMSNorm")
    RoPE = partialmethod(_plain, "RoPE")
    shape = partialmethod(_plain, "Shape")
    sigmoid = partialmethod(_plain, "Sigmoid")
    silu = partialmethod(_plain, "Silu")
    sqrt = partialmethod(_plain, "Sqrt")
    sub = partialmethod(_plain, "Sub")
    tanh = partialmethod(_plain, "Tanh")
    cast = partialmethod(_with_attribute, "Cast", "to")
    elu = partialmethod(_with_attribute, "Elu", "alpha")
    flatten = partialmethod(_with_attribute, "Flatten", "axis")
    gather = partialmethod(_with_attribute, "Gather", "axis")
    gatherElements = partialmethod(_with_attribute, "GatherElements", "axis")
    leakyRelu = partialmethod(_with_attribute, "LeakyRelu", "alpha")
    softmax = partialmethod(_with_attribute, "Softmax", "axis")
    transpose = partialmethod(_with_attribute, "Transpose", "perm")
    expand = partialmethod(_with_ints, "Expand")
    reshape = partialmethod(_with_ints, "Reshape")
    squeeze = partialmethod(_with_ints, "Squeeze")
    unsqueeze = partialmethod(_with_ints, "Unsqueeze")
    reduceMean = partialmethod(_reduce, "ReduceMean")
    reduceSum = partialmethod(_reduce, "ReduceSum")
    avgPool = partialmethod(_pool, "AveragePool")
    maxPool = partialmethod(_pool, "MaxPool")
    allReduceAvg = partialmethod(_plain, "AllReduceAvg")
    allReduceMax = partialmethod(_plain, "AllReduceMax")
    allReduceMin = partialmethod(_plain, "AllReduceMin")
    allReduceProd = partialmethod(_plain, "AllReduceProd")
    allReduceSum = partialmethod(_plain, "AllReduceSum")
    broadcast = partialmethod(_with_attribute, "Broadcast", "root")


def _text(tensor: Tensor) -> str:
    return f"{convert.numpy_type(tensor.code)} {tensor.dims}"
