"""Cases that other runtimes and optimizers have got wrong, each with neighbours of its kind."""

import numpy as np
import pytest
from harness import check, normal, parse

F = np.float32


def gives(graph, x, expected, opset=18, **weights):
    check(parse(graph, opset, **weights), {"x": x}, [expected])


def test_zero_padding_is_not_a_pools_own_padding():
    graph = """g (float[1,1,4,4] x) => (y) {
        padded = Pad(x, pads)
        y = MaxPool<kernel_shape=[3,3], strides=[3,3]>(padded) }"""
    pads = np.int64([0, 0, 1, 1] * 2)
    gives(graph, -np.ones((1, 1, 4, 4), F), np.zeros((1, 1, 2, 2), F), pads=pads)


@pytest.mark.parametrize("pad", ["Pad(x, pads, one)", 'Pad<mode="edge">(x, pads)', "Pad(x, pads)"])
@pytest.mark.parametrize("window", ["Conv(padded, w)", "AveragePool<kernel_shape=[3,3]>(padded)"])
@pytest.mark.parametrize("pads", [[0, 0, 1, 1] * 2, [0, 0, -1, 2, 0, 0, 1, 0], [1, 0, 1, 1] * 2])
def test_other_padding_keeps_its_meaning(pad, window, pads):
    graph = f"g (float[1,2,5,5] x) => (y) {{ padded = {pad} y = {window} }}"
    model = parse(graph, pads=np.int64(pads), one=F(1), w=normal(3, 2, 3, 3))
    check(model, {"x": normal(1, 2, 5, 5)})


@pytest.mark.parametrize(("name", "dtype"), [("double", np.float64), ("float16", np.float16)])
def test_fusions_keep_the_type(name, dtype):
    graph = f"g ({name}[3] x) => (y) {{ positive = Relu(x) y = Clip(positive, low, high) }}"
    gives(graph, dtype([-2, 0.5, 2]), dtype([0, 0.5, 1]), 14, low=dtype(-1), high=dtype(1))


@pytest.mark.parametrize(
    ("types", "x", "expected"),
    [
        ((6, 9), [-0.2, 0.2, 1.5], np.array([False, False, True])),
        ((6, 1), [-0.2, 0.2, 1.5], F([0, 0, 1])),
        ((9, 1), [-0.2, 0, 1.5], F([1, 0, 1])),
        ((10, 1), [2049, 1e6, 1e-9], F([2048, np.inf, 0])),
    ],
)
def test_a_lossy_cast_stays(types, x, expected):
    graph = "g (float[3] x) => (y) {{ lossy = Cast<to={}>(x) y = Cast<to={}>(lossy) }}"
    gives(graph.format(*types), F(x), expected)


@pytest.mark.parametrize("perm", [[0, 1], [1, 0]])
@pytest.mark.parametrize("again", [0, 1])
def test_a_transpose_ahead_of_gemm_is_read(perm, again):
    graph = f"""g (float[3,3] x) => (y) {{
        t = Transpose<perm={perm}>(x)
        y = Gemm<transA={again}>(t, w, b) }}"""
    x, w, b = normal(3, 3), normal(3, 4), normal(4)
    gives(graph, x, (x.T if perm[0] != again else x) @ w + b, w=w, b=b)


@pytest.mark.parametrize("shape", ["0,6,2", "n,6,2"])
def test_reshapes_of_an_empty_tensor(shape):
    graph = f"""g (float[{shape}] x) => (y) {{
        free = Reshape(x, first)
        y = Reshape<allowzero=1>(free, second) }}"""
    shapes = {"first": np.int64([3, 2, -1]), "second": np.int64([0, 0, 3])}
    gives(graph, np.zeros((0, 6, 2), F), np.zeros((0, 0, 3), F), **shapes)


@pytest.mark.parametrize(
    ("pool", "expected"),
    [("AveragePool<count_include_pad=1,", [1.5, 3.5, 5]), ("MaxPool<pads=[1,1],", [1, 3, 5])],
)
def test_windows_at_the_edge(pool, expected):
    graph = (
        f"g (float[1,1,5] x) => (y) {{ y = {pool} kernel_shape=[2], strides=[2], ceil_mode=1>(x) }}"
    )
    gives(graph, F([[[1, 2, 3, 4, 5]]]), F([[expected]]), 22)


@pytest.mark.parametrize("length", ["10", "n"])
@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [(9, 0, -3, [9, 6, 3]), (0, 5, -1, []), (99, -99, -4, [9, 5, 1]), (-99, 99, 8, [0, 8])],
)
def test_slices_clamp(length, start, end, step, expected):
    graph = f"g (float[{length}] x) => (y) {{ y = Slice(x, start, end, axis, step) }}"
    bounds = {"start": [start], "end": [end], "axis": [0], "step": [step]}
    gives(graph, np.arange(10, dtype=F), F(expected), **bounds)


def test_negative_indices_at_run_time():
    graph = "g (int64[3] x) => (y) { y = Gather(data, x) }"
    gives(graph, np.int64([-1, -3, 0]), F([5, 3, 1]), data=F([1, 2, 3, 4, 5]))


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 3)])
def test_softmax_has_its_opsets_meaning(opset, share):
    graph = "g (float[2,3,4] x) => (y) { y = Softmax<axis=1>(x) }"
    gives(graph, np.ones((2, 3, 4), F), np.full((2, 3, 4), share, F), opset)


@pytest.mark.parametrize("repeats", [1, 64])
@pytest.mark.parametrize(
    "norm", ["LayerNormalization(x, g)", "InstanceNormalization(x, one, zero)"]
)
def test_variance_survives_a_large_mean(repeats, norm):
    graph = f"g (float[1,1,{4 * repeats}] x) => (y) {{ y = {norm} }}"
    x = np.tile(F([[[40000, 40001, 40002, 40003]]]), repeats)
    expected = np.tile(F([[[-1.341635, -0.447212, 0.447212, 1.341635]]]), repeats)
    gives(graph, x, expected, 17, g=np.ones(4 * repeats, F), one=F([1]), zero=F([0]))


@pytest.mark.parametrize(("condition", "expected"), [(False, [4, 3]), (True, [6, 7])])
def test_branches_capture_an_initializer(condition, expected):
    graph = """g (bool c, float[2] x) => (y) {
        y = If<then_branch = t () => (float[2] sum) { sum = Add(x, w) },
               else_branch = e () => (float[2] rest) { rest = Sub(x, w) }>(c) }"""
    check(parse(graph, w=F([1, 2])), {"c": np.array(condition), "x": F([5, 5])}, [F(expected)])
