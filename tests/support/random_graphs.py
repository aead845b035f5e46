"""Random valid graphs, made of the steps and idioms that exporters emit.

A size is a number, or the name of a free dimension. Steps avoid small divisors and large values, so
that correct engines agree closely. One graph in a few thousand still cancels to mere rounding.
"""

import math
import random
from typing import NamedTuple

import numpy as np
import onnx
from harness import parse

SIZES = [1, 2, 3, 4, 5, 7, 8, 16, 17, 24, 33]
MOST_ELEMENTS = 40_000
LARGEST_FREE = 9


class Tensor(NamedTuple):
    name: str
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)


def is_fixed(*sizes):
    return all(isinstance(size, int) for size in sizes)


class Graph:
    """A graph under construction. Each step takes a tensor and gives one, or None if it cannot."""

    def __init__(self, seed, sizes=SIZES, dtype=np.float32):
        self.dtype = np.dtype(dtype)
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.sizes = self.random.choice, sizes
        self.nodes, self.weights, self.inputs, self.tensors = [], {}, [], []

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def size(self, free=None):
        return free if free and self.chance(0.4) else self.pick(self.sizes)

    def input(self, *shape):
        self.inputs.append(Tensor(f"x{len(self.inputs)}", shape))
        self.tensors.append(self.inputs[-1])
        return self.inputs[-1]

    def constant(self, value, dtype=None):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(value, dtype or self.dtype)
        return Tensor(name, self.weights[name].shape)

    def ints(self, *values):
        return self.constant(values, np.int64)

    def weight(self, *shape, fan_in=1):
        return self.constant(self.numbers.standard_normal(shape) / math.sqrt(max(fan_in, 1)))

    def helper(self, op, *inputs, **attributes):
        """Adds a node whose result no later step picks up."""
        name = f"t{len(self.nodes)}"
        names = [x.name if x else "" for x in inputs]
        self.nodes.append(onnx.helper.make_node(op, names, [name], name, **attributes))
        return Tensor(name, ())

    def op(self, op, *inputs, shape=None, **attributes):
        shape = inputs[0].shape if shape is None else tuple(shape)
        self.tensors.append(Tensor(self.helper(op, *inputs, **attributes).name, shape))
        return self.tensors[-1]

    def operand(self, shape):
        """Something that broadcasts to `shape`: an earlier tensor, a weight or a new input."""
        earlier = [
            x
            for x in self.tensors
            if x.rank <= len(shape)
            and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False))
        ]
        if earlier and self.chance():
            return self.pick(earlier)
        part = [s if self.chance(0.6) else 1 for s in shape[self.random.randint(0, len(shape)) :]]
        return self.weight(*part) if is_fixed(*part) and self.chance(0.8) else self.input(*part)

    def grow(self, steps, count):
        for _ in range(20 * count):
            recent = self.tensors[-1] if self.chance(0.75) else self.pick(self.tensors)
            elements = math.prod(s if is_fixed(s) else LARGEST_FREE for s in recent.shape)
            if elements <= MOST_ELEMENTS and self.pick(steps)(self, recent):
                count -= 1
            if count == 0:
                break

    def model(self):
        """Exposes all that nothing reads, and a few intermediates."""
        model = parse("g () => () {}", 20, **self.weights)
        model.graph.node.extend(self.nodes)
        for x in self.inputs:
            code = onnx.helper.np_dtype_to_tensor_dtype(self.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(x.name, code, x.shape))
        read = {name for node in self.nodes for name in node.input}
        for x in self.tensors:
            if x.name not in read or self.chance(0.06):
                model.graph.output.add(name=x.name)
        return model

    def feeds(self, least=1, special=()):
        """Inputs, with new sizes for the free dimensions and a few `special` values strewn in."""
        free, feeds = {}, {}
        for x in self.inputs:
            for size in x.shape:
                free.setdefault(
                    size, size if is_fixed(size) else self.random.randint(least, LARGEST_FREE)
                )
            values = self.numbers.standard_normal([free[size] for size in x.shape], np.float32)
            for value in special if values.size else ():
                values.flat[self.random.randrange(values.size)] = value
            feeds[x.name] = values.astype(self.dtype)
        return feeds
