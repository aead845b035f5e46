"""A Triton kernel as a custom operator. It needs torch and triton, but no GPU."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import onnx.parser
import torch
import triton
import triton.language as tl

import graphkiln
from graphkiln import custom

BLOCK = 256


@triton.jit
def add_blocks(x, y, out, count, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    inside = offsets < count
    tl.store(out + offsets, tl.load(x + offsets, inside) + tl.load(y + offsets, inside), inside)


add = custom.define("demo::add(Tensor x, Tensor y) -> Tensor")


@add.shape_rule
def vectors(x, y):
    (a,), (b,) = x.shape, y.shape
    return custom.Spec(x.dtype, (custom.same(a, b, "the lengths"),))


@add.kernel(applies=lambda x, y: x.dtype == y.dtype)
def with_triton(x, y, out):
    add_blocks[(triton.cdiv(out.size, BLOCK),)](
        *map(torch.from_dlpack, (x, y, out)), out.size, BLOCK
    )


model = graphkiln.load(
    onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18, "demo": 1]>
    g (float[N] x, float[N] y) => (float[N] sum) { sum = demo.add(x, y) }""")
)
x, y = torch.rand(2, 10_001, generator=torch.Generator().manual_seed(0))
for name, result in {"model": model.run({"x": x, "y": y})["sum"], "direct": add(x, y)}.items():
    print(name, "matches PyTorch:", np.array_equal(result, (x + y).numpy()))
