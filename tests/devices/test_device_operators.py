"""What every device must get right. tests/infini runs these on the real libraries too."""

import collections
import functools
from concurrent.futures import ThreadPoolExecutor

import conformance
import numpy as np
import pytest
from harness import assert_close, normal, parse, single
from on_device import agree, load

import graphkiln
import graphkiln.backend

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -2.5, 1, -1, 30, -200, 200], np.float32)
# A device rounds to float16 after each node, as the portable kernels do, and like them ends two
# units in the last place from this case's answer. test_conformance.py lists it for them.
ROUNDS_DIFFERENTLY = "test_attention_4d_causal_fp16_expanded"


def ints(*values):
    return np.array(values, np.int64)


def test_each_node_case_is_right_or_refused_at_load(device, monkeypatch, capsys):
    def outcome(case, where):
        loader = functools.partial(graphkiln.load, device=where)
        monkeypatch.setattr(graphkiln.backend, "load", loader)
        try:
            conformance.run_case(case, optimize=True)
        except (graphkiln.Error, AssertionError) as error:
            return "refused" if "nodes cannot run" in str(error) else f"{case.name}: {error}"
        return "passed"

    cases = [case for case in conformance.node_cases() if outcome(case, "cpu") == "passed"]
    counts = collections.Counter(outcome(case, device) for case in cases)
    passed, refused = counts.pop("passed"), counts.pop("refused")
    with capsys.disabled():
        print(f"\n{device}: {passed} node cases passed, {refused} refused, of {len(cases)}")
    assert [miss for miss in counts if not miss.startswith(f"{ROUNDS_DIFFERENTLY}:")] == []
    assert device != "hidden" or passed > 2 * refused  # a real prefix may have few operators


@pytest.mark.parametrize(
    "op_type",
    """Abs Celu Elu Erf Exp Floor HardSigmoid IsInf IsNaN LeakyRelu Log Neg Reciprocal Relu Round
    Selu Shrink Sigmoid Sign Softplus Sqrt Tanh ThresholdedRelu ReduceMax ReduceLogSumExp
    ArgMax""".split(),  # noqa: SIM905
)
def test_special_values(op_type, device):
    model, feeds = single(op_type, SPECIAL)
    (expected,) = graphkiln.load(model).run(feeds).values()
    (actual,) = load(model, device).run(feeds).values()
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-7, strict=True)


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul", "Div", "Max", "LessOrEqual"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint16"])
def test_broadcasting(op_type, dtype, device):
    a, b = (abs(normal(*shape) * 99).astype(dtype) + 1 for shape in [(3, 1, 5), (4, 1)])
    agree(*single(op_type, a, b), device)


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_integer_division_never_traps(op_type, device):
    least = np.iinfo(np.int64).min
    model, feeds = single(op_type, ints(least, 7, -7, 9), ints(-1, -1, 2, -4))
    loaded = agree(model, feeds, device)
    with pytest.raises(graphkiln.InputError, match="divided by zero"):
        loaded.run(feeds | {"x1": ints(1, 0, 1, 1)})


@pytest.mark.parametrize(
    ("op_type", "inputs", "expected"),
    [
        ("PRelu", [np.uint32([1, 5]), np.uint32([3])], [1, 5]),
        ("PRelu", [np.int32([-(2**31), -2, 5]), np.int32([1, 3, 3])], [-(2**31), -6, 5]),
        ("Pow", [ints(2, 1, -1, -1, 3), ints(-1, -2, -3, -4, 2)], [0, 1, -1, 1, 9]),
        ("Clip", [np.float32([np.inf, -1]), np.float32(0)], [np.finfo("float32").max, 0]),
        ("Clip", [np.float64([-np.inf, 1]), None, np.float64(0)], [np.finfo("float64").min, 0]),
        ("Clip", [np.float16([np.inf, -1]), np.float16(0)], [np.inf, 0]),
        ("PRelu", [np.float32([2, -2]), np.float32([np.inf])], [2, -np.inf]),
        ("ReduceL2", [np.float32([3 * 2.0**100, 4 * 2.0**100])], [5 * 2.0**100]),
        ("ReduceL2", [np.float32([3 * 2.0**-100, 4 * 2.0**-100])], [5 * 2.0**-100]),
        ("HardSwish", [np.float32([2.0**127, 3])], [2.0**127, 3]),
        ("Pad", [np.complex64([1j]), ints(1, 1)], [0, 1j, 0]),
    ],
)
def test_unusual_operands(op_type, inputs, expected, device):
    model, feeds = single(op_type, *inputs)
    for loaded in (graphkiln.load(model, optimize=False), load(model, device)):
        assert loaded.run(feeds)["y0"].tolist() == expected


@pytest.mark.parametrize(
    ("op_type", "alpha"), [("LeakyRelu", np.inf), ("Elu", np.inf), ("Selu", np.inf), ("Celu", 0.0)]
)
def test_unusual_alphas(op_type, alpha, device):
    agree(*single(op_type, np.float32([2, -2]), alpha=alpha), device)


def test_zero_to_a_negative_power_is_an_error(device):
    model, feeds = single("Pow", ints(0, 2), ints(1, -1))
    with pytest.raises(graphkiln.InputError, match="divided by zero"):
        agree(model, feeds, device).run(feeds | {"x1": ints(-1, 1)})


def test_an_infinite_weight_reaches_only_its_own_outputs(device):
    weights = np.float32([[[np.inf, 2]]])
    model, feeds = single("ConvTranspose", np.float32([[[1, 3]]]), weights, strides=[3])
    assert load(model, device).run(feeds)["y0"].tolist() == [[[np.inf, 2, 0, np.inf, 6]]]


def test_max_pool_does_not_round_wide_integers(device):
    model, feeds = single("MaxPool", np.int32([[[2**24 + 1, 3]]]), kernel_shape=[2])
    with pytest.raises(graphkiln.UnsupportedError, match="integers of up to 16 bits"):
        graphkiln.load(model, device=device)
    assert load(model, device, fallback="cpu").run(feeds)["y0"].item() == 2**24 + 1


def test_casts_to_half_round_to_nearest(device):
    x = normal(500) * 100
    (y,) = load(single("Cast", x, to=10)[0], device).run({"x0": x}).values()
    np.testing.assert_array_equal(y, x.astype(np.float16), strict=True)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((4,), (4,)),
        ((3, 4), (4,)),
        ((4,), (2, 4, 5)),
        ((2, 3, 1), (1, 5)),
        ((2, 3, 6, 4), (2, 3, 4, 5)),
        ((2, 1, 6, 4), (3, 4, 1)),
        ((3, 0), (0, 2)),
        ((0, 4), (4, 2)),
    ],
)
def test_matrix_products(a, b, device):
    agree(*single("MatMul", normal(*a), normal(*b)), device)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("op_type", ["Conv", "MaxPool", "AveragePool"])
def test_windows(op_type, seed, device):
    random = np.random.default_rng(seed)
    rank = [2, 2, 1, 3][seed % 4]

    def sizes(low, high):
        return random.integers(low, high, rank, endpoint=True).tolist()

    kernel, pads = sizes(2, 3), sizes(0, 1)
    attributes = {
        "kernel_shape": kernel,
        "strides": sizes(1, 3),
        "dilations": sizes(1, 1 + seed % 2),
    }
    attributes["pads"] = pads + (pads if seed % 3 else sizes(0, 1))
    inputs = [normal(2, 4, *sizes(5, 8))]
    if op_type == "Conv":
        attributes["group"] = groups = 2 if seed % 5 == 0 else 1
        inputs += [normal(6, 4 // groups, *kernel), normal(6)][: random.integers(1, 3)]
    else:
        attributes["ceil_mode"] = int(random.integers(2))
    if op_type == "AveragePool":
        attributes["count_include_pad"] = int(random.integers(2))
    agree(*single(op_type, *inputs, opset=19, **attributes), device)


@pytest.mark.parametrize(
    ("op_type", "indices"),
    [("Gather", ints(2, -3)), ("GatherElements", ints(2, -3)[None]), ("GatherND", ints(2, -3))],
)
def test_a_bad_index_never_reaches_the_device(op_type, indices, device):
    model, feeds = single(op_type, normal(3, 4), indices)
    loaded = agree(model, feeds, device)
    with pytest.raises(graphkiln.InputError, match="index 9 is out of range"):
        loaded.run(feeds | {"x1": indices + 7})
    if op_type != "GatherElements":
        with pytest.raises(graphkiln.InputError, match="out of range for an axis of 0"):
            loaded.run(feeds | {"x0": normal(0, 4)})


def test_views_feed_operators(device):
    model = parse(
        """g (float[a, 4, 6] x) => (y, z, w) {
            t = Transpose<perm = [2, 0, 1]>(x)
            r = Relu(t)
            y = Slice(r, starts, ends, axes, steps)
            s = Add(y, y)
            f = Flatten<axis = 2>(s)
            z = Concat<axis = 0>(f, f)
            low, w = Split<axis = 2, num_outputs = 2>(x)
        }""",
        starts=ints(-1, 3),
        ends=ints(-99, 0),
        axes=ints(0, 2),
        steps=ints(-2, -1),
    )
    for batch in (3, 1, 0):
        agree(model, {"x": normal(batch, 4, 6)}, device)


def test_threads_share_a_model_across_shapes(device):
    model = parse(
        "g (float[n, 8] x) => (y) { p = MatMul(x, w) q = Add(p, b) y = Relu(q) }",
        w=normal(8, 5),
        b=normal(5),
    )
    native, loaded = graphkiln.load(model), load(model, device)

    def compare(i):
        feeds = {"x": normal(1 + i % 23 if i % 2 else 2, 8, seed=i)}
        assert_close(loaded.run(feeds)["y"], native.run(feeds)["y"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compare, range(120)))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pads_that_also_cut(mode, device):
    model, feeds = single("Pad", normal(2, 5, 6), ints(0, 3, -2, 1, -1, 2), opset=19, mode=mode)
    agree(model, feeds, device)


@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_convolution(groups, device):
    attributes = {"strides": [2, 3], "dilations": [2, 1], "pads": [1, 2, 0, 1], "group": groups}
    inputs = normal(2, 4, 3, 5), normal(4, 3, 3, 2), normal(3 * groups)
    agree(*single("ConvTranspose", *inputs, output_padding=[1, 0], **attributes), device)


@pytest.mark.parametrize("length", [0, 3])
@pytest.mark.parametrize(("queries", "values", "decays"), [(4, 0, 2), (2, 4, 4 * 3)])
def test_linear_attention(device, length, queries, values, decays):
    heads = values or 2
    q, k, v, decay, beta = (
        normal(2, length, n) / 3 for n in (queries * 3, 6, heads * 5, decays, 1)
    )
    options = {"q_num_heads": queries, "kv_num_heads": 2, "v_num_heads": values, "opset": 29}
    past = normal(2, heads, 3, 5) if values else None
    agree(*single("LinearAttention", q, k, v, past, decay, beta, outputs=3, **options), device)
