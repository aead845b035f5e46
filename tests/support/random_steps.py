"""The steps of random graphs. Each continues the tensor `x` of a graph `g`, or declines."""

import math

import numpy as np
from random_graphs import is_fixed


def replaced(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def fixed_axis(g, x):
    axes = [axis for axis, size in enumerate(x.shape) if is_fixed(size)]
    return g.pick(axes) if axes else None


def unary(g, x):
    return g.op(
        g.pick(["Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Erf", "LeakyRelu", "Identity"]), x
    )


def activation(g, x):
    op = g.pick(["Gelu", "HardSwish", "HardSigmoid", "Softplus", "Elu", "Clip", "PRelu"])
    if op == "Clip":
        return g.op(op, x, *[g.constant(bound) if g.chance(0.8) else None for bound in (-0.5, 2)])
    if op == "Gelu":
        return g.op(op, x, approximate=g.pick(["none", "tanh"]))
    return (
        g.op(op, x, g.weight(1))
        if op == "PRelu" and x.rank
        else g.op("Elu" if op == "PRelu" else op, x)
    )


def binary(g, x):
    operands = [x, g.operand(x.shape)]
    g.random.shuffle(operands)
    return g.op(g.pick(["Add", "Add", "Sub", "Mul", "Max", "Min"]), *operands, shape=x.shape)


def with_number(g, x):
    """Includes the zeros and ones that tempt an optimizer."""
    op, number = g.pick(
        [("Mul", 0), ("Mul", 1), ("Mul", -1.5), ("Add", 0), ("Sub", 0.3), ("Div", 1), ("Div", 3)]
    )
    shape = (1,) * g.random.randint(0, min(x.rank + 1, 4))
    return g.op(op, x, g.constant(np.full(shape, number)), shape=shape[x.rank :] + x.shape)


def quotient(g, x):
    return g.op("Div", x, g.op("Add", g.op("Abs", g.operand(x.shape)), g.constant(1)))


def select(g, x):
    condition = g.helper("IsNaN", x) if g.chance(0.3) else g.helper("Less", x, g.constant(0.371))
    return g.op("Where", condition, g.operand(x.shape), x, shape=x.shape)


def gate(g, x):
    if g.chance():
        return g.op("Mul", x, g.op("Sigmoid", x))
    curve = g.op("Add", g.op("Erf", g.op("Div", x, g.constant(math.sqrt(2)))), g.constant(1))
    return g.op("Mul", g.op("Mul", x, curve), g.constant(g.pick([0.5, 0.5, 0.6])))


def bounded(g, x):
    """Between bounds that the run gives, which may then be anything."""
    return g.op("Clip", x, *(g.input() if g.chance() else g.constant(n) for n in (-0.5, 2)))


def scaled(g, x):
    """Far enough to leave the range of float16."""
    return g.op("Mul", x, g.constant(g.pick([300, 0.003, 7.7])))


def stepped(g, x):
    """Ends in an operator that is not continuous."""
    if op := g.pick([None, "Floor", "Ceil", "Round", "Sign"]):
        return g.op(op, x)
    test = g.pick([("IsInf",), ("IsNaN",), ("Equal", g.constant(0)), ("Less", g.operand(x.shape))])
    condition = g.helper(test[0], x, *test[1:])
    return g.op("Where", condition, g.constant(1), g.constant(0), shape=x.shape)


def transpose(g, x):
    perm = g.random.sample(range(x.rank), x.rank)
    return perm and g.op("Transpose", x, perm=perm, shape=[x.shape[axis] for axis in perm])


def reshape_to(g, x, shape):
    """Reads free sizes from the tensor's shape, as exporters do."""
    sizes = [
        g.ints(size)
        if is_fixed(size)
        else g.helper("Gather", g.helper("Shape", x), g.ints(x.shape.index(size)))
        for size in shape
    ]
    return g.op("Reshape", x, g.helper("Concat", *sizes, axis=0), allowzero=1, shape=shape)


def reshape(g, x):
    if (axis := fixed_axis(g, x)) is None:
        return None
    pair = x.shape[axis : axis + 2]
    if len(pair) == 2 and is_fixed(*pair) and g.chance():
        return reshape_to(g, x, (*x.shape[:axis], math.prod(pair), *x.shape[axis + 2 :]))
    outer = g.pick([n for n in range(1, 9) if pair[0] % n == 0])
    shape = (*x.shape[:axis], outer, pair[0] // outer, *x.shape[axis + 1 :])
    return x.rank < 5 and reshape_to(g, x, shape)


def repeat(g, x):
    axis, times = g.random.randint(0, x.rank), g.pick([1, 2, 3])
    if x.rank > 3:
        return None
    x = g.op("Unsqueeze", x, g.ints(axis), shape=(*x.shape[:axis], 1, *x.shape[axis:]))
    target = g.ints(*replaced((1,) * x.rank, axis, times))
    return g.op("Expand", x, target, shape=replaced(x.shape, axis, times))


def part(g, x):
    if (axis := fixed_axis(g, x)) is None:
        return None
    size, step = x.shape[axis], g.pick([1, 1, 2, -1, -3])
    start, end = sorted([g.random.randint(0, size), g.random.randint(0, size)], reverse=step < 0)
    length = len(range(size)[start:end:step])
    bounds = (g.ints(n) for n in (start, end, axis, step))
    allowed = length > 0 or 0 in g.sizes
    return allowed and g.op("Slice", x, *bounds, shape=replaced(x.shape, axis, length))


def gather(g, x):
    axis = fixed_axis(g, x)
    if axis is None or (size := x.shape[axis]) == 0:
        return None
    indices = g.numbers.integers(-size, size, g.pick([(), (3,)]))
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return g.op("Gather", x, g.constant(indices, np.int64), axis=axis, shape=shape)


def concat(g, x):
    if (axis := fixed_axis(g, x)) is None:
        return None
    rest = replaced(x.shape, axis, None)
    fitting = [y for y in g.tensors if y.rank == x.rank and replaced(y.shape, axis, None) == rest]
    other = g.pick([y for y in fitting if is_fixed(y.shape[axis])])
    shape = replaced(x.shape, axis, x.shape[axis] + other.shape[axis])
    return g.op("Concat", x, other, axis=axis, shape=shape)


def reduce(g, x, ops=("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")):
    if x.rank < 2:
        return None
    axes, keep = g.random.sample(range(x.rank), g.pick([1, 1, 2])), g.chance(0.7)
    shape = [1 if a in axes else size for a, size in enumerate(x.shape) if keep or a not in axes]
    y = g.op(g.pick(ops), x, g.ints(*axes), keepdims=keep, shape=shape)
    return g.op("Tanh", g.op("Div", y, g.constant(8)))


def total(g, x):
    return reduce(g, x, ["ReduceSum"])


def linear(g, x, width=None):
    if x.rank == 0 or not is_fixed(depth := x.shape[-1]):
        return None
    width = width or g.size()
    shape = (*x.shape[:-1], width)
    if x.rank == 2 and depth and g.chance():
        weights = g.weight(width, depth, fan_in=depth), g.weight(width)
        return g.op("Gemm", x, *weights, transB=1, alpha=g.pick([1.0, 0.5]), shape=shape)
    y = g.op("MatMul", x, g.weight(depth, width, fan_in=depth), shape=shape)
    return g.op("Add", y, g.weight(width)) if g.chance(0.7) else y


def swap_last(g, x):
    perm = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    return g.op("Transpose", x, perm=perm, shape=[x.shape[axis] for axis in perm])


def product(g, x):
    """Of two computed tensors, or with the weights on the left."""
    if x.rank < 2:
        return None
    *batch, rows, _ = x.shape
    if is_fixed(rows) and g.chance():
        left = g.weight(g.size(), rows, fan_in=rows)
        return g.op("MatMul", left, x, shape=replaced(x.shape, x.rank - 2, left.shape[0]))
    if is_fixed(rows) and rows > 40:
        return None
    y = g.op("MatMul", x, swap_last(g, g.op("Tanh", x)), shape=(*batch, rows, rows))
    return g.op("Div", y, g.constant(8))


def softmax(g, x):
    op = g.pick(["Softmax", "Softmax", "LogSoftmax"])
    return x.rank and g.op(op, x, axis=g.pick([-1, -1, g.random.randrange(x.rank)]))


def layer_norm(g, x):
    if x.rank == 0 or not is_fixed(width := x.shape[-1]):
        return None
    if g.chance():
        bias = [g.weight(width)] if g.chance() else []
        return g.op("LayerNormalization", x, g.weight(width), *bias, epsilon=0.1)
    axis = g.pick([x.rank - 1] * 3 + [0])

    def mean(y):
        return g.op("ReduceMean", y, g.ints(axis), shape=replaced(x.shape, axis, 1))

    if g.chance():
        x = g.op("Sub", x, mean(x))
    root = g.op("Sqrt", g.op("Add", mean(g.op("Pow", x, g.constant(2))), g.constant(0.1)))
    y = g.op("Div", x, root) if g.chance() else g.op("Mul", x, g.op("Reciprocal", root))
    return g.op("Mul", y, g.weight(width))


def attention(g, x):
    if x.rank != 3 or not is_fixed(x.shape[-1]) or (is_fixed(x.shape[1]) and x.shape[1] > 80):
        return None
    batch, length, _ = x.shape
    heads, size = g.pick([1, 2, 3]), g.pick([3, 8, 16, 20])

    def project(count):
        y = reshape_to(g, linear(g, x, count * size), (batch, length, count, size))
        return g.op("Transpose", y, perm=[0, 2, 1, 3], shape=(batch, count, length, size))

    q, k, v = project(heads), project(g.pick([1, heads])), project(g.pick([1, heads]))
    scores = g.op("MatMul", q, swap_last(g, k), shape=(batch, heads, length, length))
    if g.chance(0.8):
        scores = g.op(g.pick(["Mul", "Div"]), scores, g.constant(g.pick([0.5, 2])))
    guarded = g.chance()
    if g.chance(0.7):
        mask = g.operand(scores.shape)
        if guarded:
            hidden = g.helper("Less", mask, g.constant(0.123))
            mask = g.helper("Where", hidden, g.constant(-np.inf), g.constant(0))
        # Other steps must not pick up infinities.
        scores = g.helper("Add", scores, mask)
    weights = g.helper("Softmax", scores, axis=g.pick([-1] * 7 + [2]))
    if guarded:
        weights = g.helper("Where", g.helper("IsNaN", weights), g.constant(0), weights)
    y = g.op("MatMul", weights, v, shape=q.shape)
    y = g.op("Transpose", y, perm=[0, 2, 1, 3], shape=(batch, length, heads, size))
    return reshape_to(g, y, (batch, length, heads * size))


def is_image(x):
    return x.rank in (3, 4) and is_fixed(x.shape[1])


def window(g, x, dilation=1):
    """Attributes of a window that fits, and the sizes it leaves."""
    kernel, stride = g.pick([1, 2, 3, 3, 3, 5]), g.pick([1, 1, 2])
    reach, spatial = (kernel - 1) * dilation, x.shape[2:]
    roomy = all(is_fixed(size) and size > reach for size in spatial)
    padding = 0 if roomy and g.chance(0.3) else reach
    if stride > 1 and not is_fixed(*spatial):
        stride = 1  # a free size must keep its name
    attributes = {
        "kernel_shape": [kernel] * len(spatial),
        "strides": [stride] * len(spatial),
        "pads": [padding // 2] * len(spatial) + [padding - padding // 2] * len(spatial),
    }
    sizes = [(s + padding - reach - 1) // stride + 1 if is_fixed(s) else s for s in spatial]
    return attributes, sizes


def conv(g, x):
    if not is_image(x):
        return None
    batch, channels = x.shape[:2]
    groups = g.pick([1, 1, 1, channels, math.gcd(channels, 2)])
    filters = (
        groups * g.pick([1, 1, 2]) if groups > 2 else groups * g.pick([channels, g.size(), 32])
    )
    dilation = g.pick([1, 1, 1, 2])
    attributes, sizes = window(g, x, dilation)
    if filters * channels > 8000 * groups:
        return None
    if g.chance(0.15):
        starts, ends = np.reshape(attributes.pop("pads"), (2, -1))
        pads, fill = g.ints(0, 0, *starts, 0, 0, *ends), g.constant(g.pick([0, 0, 1]))
        x = g.helper("Pad", x, pads, fill)
    shape = (filters, channels // groups, *attributes["kernel_shape"])
    weights = [g.weight(*shape, fan_in=math.prod(shape[1:])), g.weight(filters)][: g.pick([1, 2])]
    attributes |= {"group": groups, "dilations": [dilation] * len(sizes)}
    return g.op("Conv", x, *weights, shape=(batch, filters, *sizes), **attributes)


def residual_block(g, x):
    """Wide 3x3 convolutions, which have kernels of their own."""
    if x.rank != 4 or not is_image(x) or x.shape[1] > 80:
        return None

    def layer(y, filters):
        channels = y.shape[1]
        weights = g.weight(filters, channels, 3, 3, fan_in=9 * channels), g.weight(filters)
        return g.op("Conv", y, *weights, pads=[1] * 4, shape=replaced(y.shape, 1, filters))

    x = layer(x, g.pick([32, 48, 67]))
    return g.op("Relu", g.op("Add", layer(g.op("Relu", x), x.shape[1]), x))


def pool(g, x):
    if not is_image(x):
        return None
    if g.chance(0.15):
        return g.op("GlobalAveragePool", x, shape=(*x.shape[:2], *[1] * (x.rank - 2)))
    attributes, sizes = window(g, x)
    if g.chance():
        return g.op("MaxPool", x, shape=(*x.shape[:2], *sizes), **attributes)
    attributes["count_include_pad"] = g.chance()
    return g.op("AveragePool", x, shape=(*x.shape[:2], *sizes), **attributes)


def upsample(g, x):
    if not is_image(x) or not is_fixed(*x.shape[2:]):
        return None
    channels, twos = x.shape[1], [2] * (x.rank - 2)
    sizes = [2 * size for size in x.shape[2:]]
    if g.chance():
        scales, mode = g.constant([1, 1, *twos]), g.pick(["nearest", "linear"][: x.rank - 2])
        return g.op("Resize", x, None, scales, mode=mode, shape=(*x.shape[:2], *sizes))
    filters, kernel = g.size(), g.pick([2, 3, 5])
    weights = g.weight(channels, filters, *[kernel] * len(twos), fan_in=channels), g.weight(filters)
    sizes = [size + kernel - 2 for size in sizes]
    return g.op("ConvTranspose", x, *weights, strides=twos, shape=(x.shape[0], filters, *sizes))


def channel_norm(g, x):
    if not is_image(x):
        return None
    scale, bias, mean = (g.weight(x.shape[1]) for _ in range(3))
    if g.chance(0.3):
        return g.op("InstanceNormalization", x, scale, bias, epsilon=0.1)
    variance = g.constant(g.numbers.uniform(0.5, 2, x.shape[1]))
    return g.op("BatchNormalization", x, scale, bias, mean, variance)


POINTWISE = [unary, binary, binary, with_number, quotient, select, gate]
MOVES = [transpose, reshape, repeat, part, gather, concat]
ROWS = [linear, linear, product, softmax, layer_norm, attention, reduce, activation]
IMAGES = [conv, conv, conv, residual_block, pool, upsample, channel_norm, activation]
