"""Seeded random graphs whose sizes are computed from shapes, and often turn out zero.

NumPy computes each node as it is added, so a graph is valid for the inputs that it grew on. Those
have free dimensions, which leaves the optimizer only what holds for all sizes.
Set GRAPHKILN_RANDOM_GRAPHS to try more graphs.
"""

import contextlib
import math
import os
import random

import numpy as np
import onnx
import pytest
from harness import check, parse

MOST_ELEMENTS = 2000


def reshape(x, target, allowzero):
    if (target < -1).any() or (not allowzero and (target[x.ndim :] == 0).any()):
        raise ValueError
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(target)])


def expand(x, target):
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(target)))


def tile(x, repeats):
    if (repeats < 0).any():
        raise ValueError
    return np.tile(x, repeats)


def divide(a, b):
    if not b.all():
        raise ValueError
    return np.trunc(a / b).astype(np.int64)


def cut(x, start, end, axis, step):
    size = x.shape[axis[0]]
    # Going backwards from before the first element starts at it, where NumPy takes nothing.
    first = max(start[0], -size)
    return x.take(np.arange(size)[first : end[0] : step[0]], axis[0])


NUMPY = {
    "Add": np.add,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": lambda shape: np.zeros(shape, np.float32),
    "Cast": lambda x, to: x.astype(onnx.helper.tensor_dtype_to_np_dtype(to)),
    "Div": divide,
    "Equal": np.equal,
    "Expand": expand,
    "Flatten": lambda x, axis: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Less": np.less,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Range": np.arange,
    "ReduceProd": lambda x: x.prod(keepdims=True),
    "Reshape": reshape,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Slice": cut,
    "Squeeze": np.squeeze,
    "Sub": np.subtract,
    "Tile": tile,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Where": np.where,
}


class Graph:
    """Values go by name. A step that is not valid raises ValueError."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.nodes, self.values, self.weights, self.feeds = [], {}, {}, {}
        self.inputs, self.tensors, self.results = [], [], []
        for name in ("a", "b"):
            shape = [self.pick([0, 0, 1, 2, 3]) for _ in range(self.random.randint(1, 3))]
            x = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
            declared = [self.pick([None, None, size]) for size in shape]
            self.inputs.append(onnx.helper.make_tensor_value_info(name, 1, declared))
            self.values[name] = self.feeds[name] = x
            self.tensors.append(name)

    def ints(self, *values):
        name = f"w{len(self.weights)}"
        self.values[name] = self.weights[name] = np.array(values, np.int64)
        return name

    def op(self, op, *inputs, **attributes):
        value = np.asarray(NUMPY[op](*(self.values[x] for x in inputs), **attributes))
        if math.prod(max(size, 1) for size in value.shape) > MOST_ELEMENTS:
            raise ValueError
        name = f"t{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op, inputs, [name], name, **attributes))
        self.values[name] = value
        return name

    def rank(self, x):
        return self.values[x].ndim

    def length(self, x):
        axis = self.random.randrange(self.rank(x))
        return self.op("Shape", x, start=axis, end=axis + 1)

    def size(self, x):
        """One number, mostly from the shape of `x`."""
        match self.random.randrange(12):
            case 0 | 1:
                return self.ints(self.pick([-1, 0, 1, 1, 2]))
            case 2 | 3:
                op = self.pick(["Add", "Sub", "Mul", "Mul", "Div", "Min", "Max"])
                return self.op(op, self.size(x), self.size(x))
            case 4:
                return self.length(self.pick(self.tensors))
            case 5 if self.pick([True, False]):
                return self.op("ReduceProd", self.op("Shape", x))
            case 5:
                return self.op("Where", self.comparison(x), self.length(x), self.length(x))
        return self.length(x)

    def sizes(self, x, count=None):
        parts = [self.size(x) for _ in range(count or self.random.randint(1, 3))]
        return self.op("Concat", *parts, axis=0)

    def comparison(self, x):
        return self.op(self.pick(["Equal", "Equal", "Less"]), self.length(x), self.size(x))

    def step(self, x):
        rank = self.rank(x)
        axis = self.random.randrange(rank)
        match self.random.randrange(24):  # mostly Reshape, which is seldom valid
            case 0:
                return self.op("Expand", x, self.sizes(x))
            case 1:
                ends = self.pick([self.size(x), self.ints(self.pick([2**62, -(2**62)]))])
                step = self.ints(self.pick([1, 1, 2, -1]))
                return self.op("Slice", x, self.size(x), ends, self.ints(axis), step)
            case 2:
                bounds = self.size(x), self.size(x), self.ints(self.pick([1, 2, -1]))
                numbers = self.op("Range", *(self.op("Squeeze", bound) for bound in bounds))
                return self.op("Cast", numbers, to=1)
            case 3:
                return self.op("Tile", x, self.sizes(x, rank))
            case 4:
                return self.op("ConstantOfShape", self.sizes(x))
            case 5:
                return self.op("Add", x, self.pick(self.tensors))
            case 6:
                return self.op("Concat", x, self.pick(self.tensors), axis=axis)
            case 7:
                return self.op("Transpose", x, perm=self.random.sample(range(rank), rank))
            case 8:
                return self.op("Flatten", x, axis=axis)
        return self.op("Reshape", x, self.sizes(x), allowzero=self.pick([0, 0, 0, 1]))

    def grow(self, count):
        while len(self.tensors) < count:
            with contextlib.suppress(ValueError):
                x = self.pick([self.tensors[-1], self.pick(self.tensors)])
                y = self.step(x)
                self.results += [y, self.op("Shape", y), self.comparison(y)]
                self.results.append(self.op("Equal", self.length(y), self.length(x)))
                self.tensors.append(y)

    def model(self):
        model = parse("g () => () {}", 20, **self.weights)
        model.graph.node.extend(self.nodes)
        model.graph.input.extend(self.inputs)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.results)
        return model


@pytest.mark.parametrize("seed", range(int(os.getenv("GRAPHKILN_RANDOM_GRAPHS", "200"))))
def test_computed_sizes(seed):
    g = Graph(seed)
    g.grow(14)
    check(g.model(), g.feeds, [g.values[name] for name in g.results])
