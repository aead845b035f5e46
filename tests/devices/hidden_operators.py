"""The operators of hidden_device.cpp, which refuse what real kernels would silently get wrong.

HIDDEN_OPERATORS in the environment, which reaches the trial process too, is a JSON object:
"only" lists the operators, "slots" maps an operator to its slots, "faults" maps
"Operator:slot" to "abort", "wrong", "error" or "slow", and "absent" makes the device fail to open.
"""

import ctypes
import json
import os
import time

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

from graphkiln.devices import plugin
from graphkiln.devices.meanings import MEANINGS, RESULT_COUNTS, answers

TYPES = {number: np.dtype(name) for name, number in plugin.ONNX_TYPES.items()}
ELEMENTWISE = {"Add", "Mul", "Sub", "Div", "Eq", "Lt", "Where", "Cast", "Copy", "Maximum"}
ELEMENTWISE |= {"Addcmul"}
DENSE = {"ThnnConv2d", "Convolution", "IndexSelect", "Softmax", "MaxPool2dWithIndices"}
DENSE |= {"CudnnConvolution", "InternalConvDepthwise2d", "NativeBatchNorm", "RmsNorm"}
DENSE |= {"RotaryEmbedding", "SiluAndMul", "Sort"}

prepared = []
launched = []  # (operator, slot)


def setting(name, default):
    return json.loads(os.environ.get("HIDDEN_OPERATORS", "{}")).get(name, default)


def open_device(_kind):
    return "no driver is loaded" if setting("absent", False) else 0


def slots(name):
    if name not in setting("only", MEANINGS):
        return 0
    return sum(1 << slot for slot in setting("slots", {}).get(name, [0]))


def _decode(argument):
    values = argument.values[: argument.integer] if argument.values else []
    if argument.kind == plugin.TENSOR:
        return TYPES[argument.dtype], values, argument.strides[: argument.integer]
    text = argument.text and argument.text.decode()
    return [None, None, argument.integer, argument.real, values, text][argument.kind]


def prepare(name, slot, address, count):
    assert slots(name) >> slot & 1
    arguments = [_decode(a) for a in (plugin.Argument * count).from_address(address)]
    prepared.append((name, slot, setting("faults", {}).get(f"{name}:{slot}"), arguments))
    return len(prepared) - 1


def _array(dtype, shape, strides, address, room):
    assert shape and min(shape) > 0 and min(strides) >= 0
    memory = (ctypes.c_char * room).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=[s * dtype.itemsize for s in strides])


def launch(handle, addresses, compute=answers):
    name, slot, fault, arguments = prepared[handle]
    launched.append((name, slot))
    if fault == "abort":
        os.abort()
    if fault == "slow":
        time.sleep(0.03)
    if fault == "error":
        return "the kernel is broken"
    count = sum(isinstance(a, tuple) for a in arguments)
    places = iter((ctypes.c_size_t * 2 * count).from_address(addresses))
    values = [_array(*a, *next(places)) if isinstance(a, tuple) else a for a in arguments]
    tensors = [value for value in values if isinstance(value, np.ndarray)]
    assert name not in ELEMENTWISE or len({x.shape for x in tensors}) == 1
    assert name not in DENSE or all(x.flags.c_contiguous for x in tensors)
    first_result = len(values) - RESULT_COUNTS.get(name, 1)
    try:
        results = compute(name, values[:first_result])
    except ValueError as error:
        return str(error)
    for target, result in zip(values[first_result:] or values[1:], results, strict=False):
        assert result.shape == target.shape
        with np.errstate(all="ignore"):
            target[...] = result + 1 if fault == "wrong" else result
    return 0
