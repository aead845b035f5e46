"""Calling an operator directly, outside any model."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln import _core
from graphkiln._base import convert
from graphkiln.custom import abi
from graphkiln.custom.kernels import Fact, Operand, Plan, blaming
from graphkiln.custom.schema import BUILT_IN, Parameter, Schema
from graphkiln.errors import Error, ModelError, UnsupportedError

_WORKSPACE_ALIGNMENT = 64


def _aligned(size: int, alignment: int) -> NDArray[np.uint8]:
    memory = np.empty(size + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size]


def _allocate(operand: Operand) -> NDArray[Any]:
    width = operand.dtype.itemsize
    memory = _aligned(operand.size * width, max(operand.alignment, width))
    return convert.strided(memory.view(operand.dtype), [*operand.shape], [*operand.strides])


def _suits(array: NDArray[Any], operand: Operand) -> bool:
    axes = list(zip(array.shape, array.strides, operand.strides, strict=True))
    return (
        array.dtype == operand.dtype
        and array.flags.aligned
        and array.ctypes.data % operand.alignment == 0
        and all(length == 1 or has == wants * array.itemsize for length, has, wants in axes)
        and operand.size <= 1 + sum((length - 1) * stride for length, _, stride in axes)
    )


def _array(parameter: Parameter, value: Any) -> NDArray[Any] | None:
    if value is None:
        return None
    try:
        array = convert.as_array(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise ModelError(
            f"{parameter.name} is not a tensor in the host's memory: {error}"
        ) from None
    if not convert.is_plain(array.dtype):
        raise ModelError(f"{parameter.name} must hold numbers of a type that ONNX has")
    shares = isinstance(value, np.ndarray) or not array.flags.owndata
    if parameter.alias and not (shares and array.flags.writeable):
        raise ModelError(f"{parameter.name} is written in place, so it must be a writable array")
    return array


def _built_in_results(
    kind: str, arrays: list[Any], attributes: dict[str, Any], count: int
) -> list[Fact]:
    graph = _core.Graph()
    given = {name: value for name, value in attributes.items() if value not in (None, ())}
    values = graph.add(kind, *arrays, outputs=count, **given)
    return [(value.dtype, value.shape) for value in values]


def call(schema: Schema, planner: Callable[..., Plan | None], arguments: dict[str, Any]) -> Any:
    arrays: list[Any] = [_array(x, arguments[x.name]) for x in schema.inputs]
    written = [(x, array) for x, array in zip(schema.inputs, arrays, strict=True) if x.alias]
    for (first, a), (second, b) in itertools.combinations(written, 2):
        if np.shares_memory(a, b):
            raise ModelError(f"{first.name} and {second.name} are both written, but share memory")
    facts = [None if x is None else (x.dtype.newbyteorder("="), x.shape) for x in arrays]
    attributes = {x.name: arguments[x.name] for x in schema.attributes}
    results = []
    if schema.domain == BUILT_IN:
        results = _built_in_results(schema.name, arrays, attributes, len(schema.outputs))
    plan = planner(facts, attributes, results)
    if plan is None:
        raise UnsupportedError(f"none of your kernels for {schema.name} applies")

    staged = []
    for operand in plan.operands:
        given = None if operand.input is None else arrays[operand.input]
        is_read = operand.output is None
        # As in a graph, what is only read keeps the value that it had before the call.
        endangered = is_read and any(np.may_share_memory(given, array) for _, array in written)
        if given is not None and _suits(given, operand) and not endangered:
            staged.append(given.view())
        else:
            staged.append(_allocate(operand))
            if given is not None:
                staged[-1][...] = given
        staged[-1].flags.writeable = not is_read
    workspace = [_aligned(plan.workspace, _WORKSPACE_ALIGNMENT)] * (plan.workspace > 0)
    with blaming(f"kernel {plan.kernel}", Error):
        abi.as_function(plan.run)(*staged, *workspace)

    outputs = {}
    for operand, array in zip(plan.operands, staged, strict=True):
        if operand.output is not None:
            outputs[operand.output] = array
            if operand.input is not None and array.ctypes.data != arrays[operand.input].ctypes.data:
                arrays[operand.input][...] = array
    returns = [arguments[x.name] if x.alias else outputs[i] for i, x in enumerate(schema.returns)]
    return tuple(returns) if len(returns) > 1 else returns[0] if returns else None
