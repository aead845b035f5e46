"""Makes the test plugin stand in for a real accelerator's prefix. hidden_device.cpp calls this.

The operators, slots, types and faults are read from InfiniOps and InfiniRT at the commits in
third_party/manifest.toml, as a build with asserts has them. What a vendor's closed library does
inside, such as the size of a workspace, is assumed. hidden_operators.py does the arithmetic.
"""

import ctypes
import math
import os
import threading
import time

import hidden_operators
import numpy as np
from hidden_operators import setting

from graphkiln.devices import plugin
from graphkiln.devices.meanings import MEANINGS, answers

PREFIXES = [
    f"{vendor}{aten}" for vendor in ("nvidia", "ascend", "cambricon") for aten in ("", "+aten")
]

# Hazards, which hidden_device.cpp acts out.
ALLOCATES = 1  # preparing it allocates and copies on the default stream
THREAD_HANDLE = 2  # it uses a handle that each thread makes once
DEFAULT_STREAM = 4  # it runs off the queue's stream, but in order with it
SIDE_STREAM = 8  # it runs off the queue's stream, in no order

ALL = set(plugin.ONNX_TYPES)
MODEL_FLOATS = {"float32", "float16", "bfloat16"}
FLOATS = MODEL_FLOATS | {"float64"}
INDICES = {"int32", "int64"}


def _each(names, types):
    return dict.fromkeys(names.split(), types)


# The types of each vendor's kernels in slot 0. Any other ends the process.
NATIVE = {
    "nvidia": _each("Add Mul Copy Fill Gemm", ALL)
    | _each("Gelu Sigmoid Silu SiluAndMul Swiglu Softmax", FLOATS)
    | _each("Convolution RmsNorm AddRmsNorm FusedAddRmsNorm CausalSoftmax", MODEL_FLOATS)
    | _each("RotaryEmbedding Embedding", MODEL_FLOATS | INDICES)
    | {"Relu": FLOATS | {"int8", "int16", "int32", "int64", "uint8"}},
    "ascend": _each("Add Mul Cast Cat Embedding", ALL - {"float64"})
    | _each("Gemm Matmul Linear", MODEL_FLOATS),
    "cambricon": _each("Add Embedding", MODEL_FLOATS | INDICES)
    | _each("Gemm RmsNorm FusedAddRmsNorm SiluAndMul", MODEL_FLOATS),
}
# ATen calls with no stream guard. The others are generated, into slot 8, and Ascend's lack it too.
HANDWRITTEN = {"Add": 1, "Gemm": 2, "RotaryEmbedding": 1, "ScaledDotProductAttention": 1}
NOT_GENERATED = {*HANDWRITTEN, *(name for kernels in NATIVE.values() for name in kernels)} - {
    *("Add", "Cat", "Gelu", "Linear", "Matmul", "Mul", "Relu", "Sigmoid", "Silu", "Softmax")
}
CUDA_ONLY = {"CudnnConvolution", "InternalConvDepthwise2d"}
ONE_TYPE = {"Add", "Mul", "Copy", "Relu"}

# These let the library shorten float32 to ten bits of mantissa.
IN_TF32 = {("nvidia", "Gemm"), ("ascend", "Matmul"), ("ascend", "Linear")}
TF32_FROM = 16  # cuBLAS may keep shorter sums off the tensor cores
SECONDS_PER_NAIVE_PRODUCT = 5e-9  # NVIDIA's Convolution is a loop in one thread per output

opened = []
numbering = threading.Lock()
calls = {}  # by handle: the operator, its slot and its arguments


def _slots(name, vendor, aten):
    found = [0] if name in NATIVE[vendor] else []
    if (vendor, name) == ("nvidia", "Gemm"):
        found.append(1)  # cuBLASLt
    if aten and name in HANDWRITTEN:
        found.append(HANDWRITTEN[name])
    if aten and name not in NOT_GENERATED and (vendor == "nvidia" or name not in CUDA_ONLY):
        found.append(8)
    return found


def settings(prefix):
    """The value of HIDDEN_OPERATORS for one of PREFIXES."""
    vendor, _, aten = prefix.partition("+")
    table = {name: found for name in MEANINGS if (found := _slots(name, vendor, aten))}
    return {"vendor": vendor, "only": list(table), "slots": table}


def _vendor():
    return setting("vendor", None)


def _is_native(name, slot):
    return slot == 0 or (name, slot) == ("Gemm", 1)


def _tensors(arguments):
    return [argument for argument in arguments if isinstance(argument, tuple)]


def open_device(kind, index):
    opened.append(f"{kind}:{index}")
    if driver := setting("driver", None):
        ctypes.CDLL(driver)
    return hidden_operators.open_device(kind)


slots = hidden_operators.slots


def _is_asserted_against(name, slot, arguments):
    types = {dtype.name for dtype, _, _ in _tensors(arguments)}
    if name in ONE_TYPE and len(types) > 1:
        return True
    if name == "Gemm" and arguments[2] is not None:
        return True
    if (_vendor(), name, slot) == ("cambricon", "Gemm", 0) and any(arguments[5:7]):
        return True
    return _is_native(name, slot) and not types <= NATIVE[_vendor()][name]


def prepare(name, slot, address, count):
    arguments = [
        hidden_operators._decode(a) for a in (plugin.Argument * count).from_address(address)
    ]
    if _vendor() and _is_asserted_against(name, slot, arguments):
        os.abort()
    with numbering:
        handle = hidden_operators.prepare(name, slot, address, count)
    calls[handle] = name, slot, arguments
    return handle


def traits(name, slot):
    vendor = _vendor()
    if vendor is None:
        return 0
    if _is_native(name, slot):
        return 0 if vendor != "nvidia" else THREAD_HANDLE if name == "Gemm" else ALLOCATES
    if slot == 8 and vendor != "ascend":
        return 0
    return DEFAULT_STREAM if vendor == "nvidia" else SIDE_STREAM


def workspace(handle):
    """The bytes that a call takes from its stream's pool."""
    _, slot, arguments = calls[handle]
    if _vendor() != "ascend" or slot != 0:
        return 0
    return sum(math.prod(shape) * dtype.itemsize for dtype, shape, _ in _tensors(arguments))


def _in_tf32(tensor, place):
    """Points `place` at a copy with ten bits of mantissa, and returns the copy."""
    _, shape, strides = tensor
    words = (ctypes.c_uint32 * (plugin.extent(shape, strides) + 1)).from_address(place[0])
    rounded = (np.frombuffer(words, np.uint32) + 0x1000) & 0xFFFFE000
    place[:] = rounded.ctypes.data, rounded.nbytes
    return rounded


def _as_aten_does(name, arguments):
    if name == "Hardswish":
        (x,) = arguments
        wide = x.astype(float if x.dtype == float else np.float32)
        with np.errstate(all="ignore"):
            return [wide * np.clip(wide + 3, 0, 6) / 6]
    if name == "NativeBatchNorm" and arguments[0].itemsize == 2:
        x = arguments[0].astype(float)
        mean = x.mean((0, 2), keepdims=True).astype(arguments[0].dtype).astype(float)
        return [(x - mean) / np.sqrt(x.var((0, 2), keepdims=True) + arguments[-1])]
    if name != "ScaledDotProductAttention":
        return answers(name, arguments)
    q, k, v, *options = arguments
    if q.itemsize > 2:
        (y,) = answers(name, arguments)
        # The CPU's kernel misses the NaN of a row that is shorter than a vector.
        is_blind = options[0] is None and k.shape[2] < 16
        return [np.where(is_blind & np.isnan(q).any(3, keepdims=True), 0, y)]
    identity = np.broadcast_to(np.eye(v.shape[2]), (*v.shape[:3], v.shape[2]))
    (weights,) = answers(name, [q, k, identity, *options])
    values = np.repeat(v, q.shape[1] // v.shape[1], 1)
    return answers("Matmul", [weights.astype(q.dtype), values])


def launch(handle, addresses):
    name, slot, arguments = calls[handle]
    native = (_vendor(), name) if _is_native(name, slot) else None
    tensors = _tensors(arguments)
    copies = []  # alive until the operator has run
    if native == ("nvidia", "Convolution"):
        products = math.prod(tensors[-1][1]) * math.prod(tensors[1][1][1:])
        time.sleep(SECONDS_PER_NAIVE_PRODUCT * products)
    if native in IN_TF32:
        dtype, shape, _ = tensors[0]
        if dtype.name not in MODEL_FLOATS:
            return 0  # it is taken for float32, so the result is not the product
        depth = shape[-2 if name == "Gemm" and arguments[5] else -1]
        is_forbidden = name == "Gemm" and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
        if dtype == np.float32 and depth >= TF32_FROM and not is_forbidden:
            copies += map(_in_tf32, tensors, (ctypes.c_size_t * 2 * 2).from_address(addresses))
    by_aten = _vendor() and not native
    return hidden_operators.launch(handle, addresses, _as_aten_does if by_aten else answers)
