"""Small models with the structure of large ones, and inputs for them."""

import numpy as np
import onnx.parser
from onnx.numpy_helper import from_array


def build(text, **weights):
    """A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> {text}')
    random = np.random.default_rng(0)
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            weight = random.standard_normal(weight, np.float32) / np.float32(weight[0] ** 0.5)
        model.graph.initializer.append(from_array(np.asarray(weight), name))
    return model


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def mlp():
    text = """g (float[batch, 4] x) => (float[batch, 3] y) {
        h = Gemm<transB = 1>(x, w1, b1)  r = Relu(h)  y = Gemm(r, w2, b2) }"""
    return build(text, w1=(7, 4), b1=(7,), w2=(7, 3), b2=(3,)), {"x": noise(2, 4)}


def decoder(heads=6, key_heads=3):
    """One layer with grouped heads and a cache. Like exporters, it has the cache tell the batch."""
    text = f"""g (int64[batch, new] ids, float[batch, {key_heads}, old, 4] past_k,
                  float[batch, {key_heads}, old, 4] past_v) => (logits, present_k, present_v) {{
        x = Gather(table, ids)  square = Mul(x, x)  mean = ReduceMean(square, two)
        safe = Add(mean, epsilon)  root = Sqrt(safe)  unit = Div(x, root)  n = Mul(unit, gain)
        b = Shape<end = 1>(past_k)  s = Shape<start = 1>(ids)
        split = Concat<axis = 0>(b, s, free, width)
        q0 = MatMul(n, wq)  q1 = Reshape(q0, split)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
        k0 = MatMul(n, wk)  k1 = Reshape(k0, split)  k = Transpose<perm = [0, 2, 1, 3]>(k1)
        v0 = MatMul(n, wv)  v1 = Reshape(v0, split)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
        present_k = Concat<axis = -2>(past_k, k)  present_v = Concat<axis = -2>(past_v, v)
        kv = Shape<start = 1, end = 2>(present_k)  t = Shape<start = 2, end = 3>(present_k)
        wide = Concat<axis = 0>(b, kv, repeats, t, width)  flat = Concat<axis = 0>(b, all, t, width)
        k2 = Unsqueeze(present_k, two)  k3 = Expand(k2, wide)  k4 = Reshape(k3, flat)
        v2 = Unsqueeze(present_v, two)  v3 = Expand(v2, wide)  v4 = Reshape(v3, flat)
        kt = Transpose<perm = [0, 1, 3, 2]>(k4)  raw = MatMul(q, kt)  scores = Add(raw, slopes)
        p = Softmax(scores)  a0 = MatMul(p, v4)  a1 = Transpose<perm = [0, 2, 1, 3]>(a0)
        merge = Concat<axis = 0>(b, s, free)  a2 = Reshape(a1, merge)
        o = MatMul(a2, wo)  h = Add(x, o)  m = RMSNormalization(h, gain)
        gate = MatMul(m, wg)  open = Sigmoid(gate)  up = MatMul(m, wu)  inner = Mul(open, up)
        down = MatMul(inner, wd)  y = Add(h, down)
        tied = Transpose(table)  logits = MatMul(y, tied) }}"""
    model = build(
        text,
        table=(11, 8),
        gain=(8,),
        slopes=(heads, 1, 1),
        wq=(8, 4 * heads),
        wk=(8, 4 * key_heads),
        wv=(8, 4 * key_heads),
        wo=(4 * heads, 8),
        wg=(8, 13),
        wu=(8, 13),
        wd=(13, 8),
        epsilon=np.float32(1e-5),
        free=[-1],
        width=[4],
        two=[2],
        repeats=[heads // key_heads],
        all=[heads],
    )
    cache = noise(2, key_heads, 5, 4)
    return model, {"ids": np.array([[1, 10, 3], [0, -2, 7]]), "past_k": cache, "past_v": -cache}


def residual():
    """A skip connection and an early output, which both outlive a cut."""
    text = """g (float[n, 3, 8, 8] x) => (early, y) {
        early = Conv<pads = [1, 1, 1, 1]>(x, w1)  r = Relu(early)
        b = Conv<pads = [1, 1, 1, 1]>(r, w2)  c = Conv<pads = [1, 1, 1, 1]>(b, w3)  d = Add(c, r)
        p = GlobalAveragePool(d)  f = Flatten(p)  y = MatMul(f, w4) }"""
    weights = {"w1": (4, 3, 3, 3), "w2": (4, 4, 3, 3), "w3": (4, 4, 3, 3), "w4": (4, 5)}
    return build(text, **weights), {"x": noise(2, 3, 8, 8)}


def mixing():
    """Splits that meet operators which mix their slices, a body and a sequence."""
    text = """g (float[n, 6] x, bool c) => (y, z, x) {
        h = MatMul(x, w1)  s = Softmax(h)  a, b = Split<axis = 1, num_outputs = 2>(h)
        t = Transpose(a)  gram = MatMul(t, b)  z = SequenceConstruct(gram, s)
        u = MatMul(s, w2)
        y = If<then_branch = g1 () => (p) { p = Neg(u) },
               else_branch = g2 () => (q) { q = Abs(u) }>(c) }"""
    return build(text, w1=(6, 10), w2=(10, 5)), {"x": noise(3, 6), "c": np.array(True)}


def parallel_branches():
    text = """g (float16[2, 6] x) => (y) {
        a = MatMul(x, w1)  b = MatMul(a, w2)  c = MatMul(x, w3)  d = MatMul(c, w2)
        y = Add(b, d) }"""
    whole = np.arange(36).reshape(6, 6)
    weights = {f"w{i}": np.float16(whole % (i + 2) - 1) for i in (1, 2, 3)}
    return build(text, **weights), {"x": np.float16(whole[:2] % 2)}


def respelt():
    """Its Reshape keeps the leading size only if both inputs have the same."""
    text = """g (float[a, t, 4] x, float[c] z) => (y) {
        h = MatMul(x, w)  p = Transpose<perm = [0, 2, 1]>(h)  s = Shape(z)
        target = Concat<axis = 0>(s, rest)  y = Reshape(p, target) }"""
    return build(text, w=(4, 6), rest=[6, -1]), {"x": noise(2, 3, 4), "z": noise(2)}


def odd_operands():
    """An axis that is named twice, an Expand to no axes, and one to a shape that is no list."""
    text = """g (float[2, 2, 2, 4] x) => (y) {
        h = MatMul(x, w)  e = Expand(h, none)  r = ReduceSum<keepdims = 0>(e, twice)
        y = Expand(r, wide) }"""
    source = build(text, w=(4, 6), none=np.int64([]), twice=[1, -3], wide=6)
    return source, {"x": noise(2, 2, 2, 4)}


def no_weights():
    return build("g (float[n] x) => (y) { y = Neg(x) }"), {"x": noise(3)}


def one_key_head():
    return decoder(heads=3, key_heads=1)


ALL = [
    mlp,
    decoder,
    one_key_head,
    residual,
    mixing,
    parallel_branches,
    respelt,
    odd_operands,
    no_weights,
]
