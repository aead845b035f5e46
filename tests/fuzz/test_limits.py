"""Past each limit of docs/limits.md comes a clear refusal, in little memory and time."""

import signal

import numpy as np
import pytest
from harness import check, normal, parse, single
from onnx import helper, numpy_helper
from trials import capped

import graphkiln
from graphkiln import InputError, ModelError, ResourceError

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")


def nested_bytes(depth):
    """Protobuf itself refuses to nest this deep."""

    def field(number, payload):
        size = bytes([len(payload) & 127 | 128, len(payload) >> 7])
        return bytes([number << 3 | 2]) + size + payload

    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return field(7, graph)


def functions(levels, body, last="y = Neg(x)"):
    """Each function's `body` calls the next, as F."""
    bodies = [body.replace("F", f"local.F{i + 1}") for i in range(levels)] + [last]
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    return parse(
        "g (float[n] x) => (y) { y = local.F0(x) }"
        + "".join(f"{header} F{i} (x) => (y) {{ {text} }}" for i, text in enumerate(bodies))
    )


def padded_leaf(pad):
    """Functions whose last one is called 2^17 times. `pad` edits that one."""
    branches = "then_branch = t () => (p) <float w = {1}> { p = Neg<a: int = @a>(x) }"
    last = (
        f"c = Constant<value = bool {{1}}>()  y = If<{branches}, else_branch = e () => (x) {{}}>(c)"
    )
    model = functions(17, TWICE, last)
    pad(model.functions[-1], model.functions[-1].node[1].attribute[0].g)
    return model


def sparse(*sizes):
    model = parse("g (float x) => (x) {}")
    for i, size in enumerate(sizes):
        values = numpy_helper.from_array(np.int8([5]), f"w{i}")
        indices = numpy_helper.from_array(np.int64([0]))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    return model


def one(text, declared="float[1] x", **weights):
    return parse(f"g ({declared}) => (y) {{ {text} }}", 20, **weights)


TWICE = "t = F(x) y = F(t)"
ONES = ", ".join("1" * 33)
LONG, MANY = "n" * 200_000, [f"n{i}" for i in range(10_000)]
PADDINGS = {
    "inputs": lambda f, _: f.input.extend(MANY),
    "defaults": lambda f, _: f.attribute_proto.extend(helper.make_attribute(n, 0) for n in MANY),
    "weight's name": lambda _, branch: setattr(branch.initializer[0], "name", LONG),
    "attribute's name": lambda _, branch: setattr(branch.node[0].attribute[0], "name", LONG),
}
REFUSALS = {
    "declared rank": (lambda: one("y = Neg(x)", f"float[{ONES}] x"), ModelError, "32 axes"),
    "weight's rank": (lambda: one("y = Neg(w)", w=np.ones([1] * 33)), ModelError, "32 axes"),
    "result's rank": (lambda: one("y = Reshape(x, s)", s=[1] * 33), ModelError, "32 axes"),
    "result's size": (
        lambda: one("y = Expand(x, s)", s=[2**22, 2**22 + 1]),
        ResourceError,
        r'Expand "y": its result has shape \(4194304, 4194305\), which spans over 2\^44',
    ),
    "empty result's size": (
        lambda: one("y = Expand(x, s)", s=[2**62, 0, 2**62]),
        ResourceError,
        "spans over",
    ),
    "input's size": (
        lambda: one("y = ReduceSum(x)", f"float[n, {2**63 - 1}] x"),
        ResourceError,
        "an input has shape",
    ),
    "overflow": (lambda: one("y = Tile(x, s)", "float[4] x", s=[2**62]), ModelError, "overflows"),
    "window": (
        lambda: one(
            f"y = MaxPool<kernel_shape = {[2**30] * 3}, pads = {[2**29] * 6}>(x)",
            "float[1, 1, 1, 1, 1] x",
        ),
        ModelError,
        "overflows",
    ),
    "attributes": (
        lambda: one(f"y = Neg<{', '.join(f'a{i} = 0' for i in range(257))}>(x)"),
        ModelError,
        'Neg "y" has more than 256 attributes',
    ),
    "graphs' nesting": (lambda: nested_bytes(64), ModelError, "nested more than 64 deep"),
    "recursion": (lambda: functions(3, "y = F(x)", "y = local.F0(x)"), ModelError, "calls itself"),
    "functions' nesting": (lambda: functions(128, "y = F(x)"), ModelError, "more than 128 deep"),
    "functions' nodes": (lambda: functions(60, TWICE), ModelError, r"more than \d+ nodes"),
    "functions' attributes": (
        lambda: functions(17, TWICE, f"y = Neg<__a = {[1] * 20_000}>(x)"),
        ModelError,
        r"expand to more than \d+ bytes",
    ),
    "functions' operands": (
        lambda: functions(17, TWICE, f"y = Sum({', '.join('x' * 5000)})"),
        ModelError,
        "expand to more than",
    ),
    "sparse tensor": (lambda: sparse(2**40), ModelError, '"w0" has shape .* more zeros'),
    "sparse tensors": (lambda: sparse(*[2**25] * 99), ModelError, '"w2" has shape .* more zeros'),
}


@pytest.mark.parametrize("name", REFUSALS)
@capped
def test_a_load_is_refused(name):
    make, error, message = REFUSALS[name]
    with pytest.raises(error, match=message):
        graphkiln.load(make())


@pytest.mark.parametrize("name", PADDINGS)
@capped
def test_each_call_counts_what_its_function_declares(name):
    with pytest.raises(ModelError, match=r"expand to more than \d+ bytes"):
        graphkiln.load(padded_leaf(PADDINGS[name]))


@capped
def test_a_signal_handler_stops_a_load():
    # Left alone, the import would go on to refuse the model.
    model = functions(60, TWICE).SerializeToString()
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
    with pytest.raises(KeyboardInterrupt) as stopped:
        graphkiln.load(model)
    assert stopped.value.__context__ is None


@capped
def test_models_just_inside_the_limits_run():
    x = normal(1)
    for model, expected in [
        (one("y = Reshape(x, s)", s=[1] * 32), x.reshape([1] * 32)),
        (one("v = Expand(x, s) y = Size(v)", s=[2**22, 2**22]), 2**44),
        (functions(126, "y = F(x)"), -x),
        (functions(10, TWICE), x),
    ]:
        np.testing.assert_array_equal(graphkiln.load(model).run({"x": x})["y"], expected)


@pytest.mark.parametrize(
    ("text", "x", "error", "message"),
    [
        ("y = Neg(x)", np.ones([1] * 33, "f"), InputError, "32 axes"),
        ("y = Softmax(x)", np.ones([0, 2**45], "f"), ResourceError, "spans over"),
        ("y = SplitToSequence(x)", np.ones([2**31, 0], "f"), ResourceError, "over 1048576 tensors"),
    ],
)
@capped
def test_a_run_is_refused(text, x, error, message):
    with pytest.raises(error, match=message):
        graphkiln.load(one(text, "float[] x")).run({"x": x})


@pytest.mark.parametrize("window", ["MaxPool<kernel_shape = [3]>(v)", "Conv<group = 2>(v, w)"])
@capped
def test_a_vast_line_is_refused_before_it_is_planned(window):
    text = f"v = Expand(x, s) y = {window}"
    model = graphkiln.load(one(text, s=[1, 2, 2**40], w=normal(2, 1, 3)), memory_limit=2**24)
    with pytest.raises(ResourceError, match="memory_limit"):
        model.run({"x": normal(1)})


def test_a_line_that_is_planned_late_is_right():
    check(*single("AveragePool", normal(1, 1, 2**20 + 9), kernel_shape=[3], pads=[1, 1]))


def doubling(step, start, times=43):
    steps = " ".join(f"v{i + 1} = {step}(v{i}, v{i})" for i in range(times))
    return one(f"{steps} y = Identity(v{times})", v0=start)


def left_to_run(model):
    return graphkiln.load(model, threads=1)._core.operator_types()


@capped
def test_folding_stops_doubling_a_constant():
    assert left_to_run(doubling("Concat<axis = 0>", np.int8([1]))) == ["Concat"] * (43 - 25)


@capped
def test_folding_leaves_strings_alone():
    assert left_to_run(doubling("StringConcat", np.array(["a"], object))) == ["StringConcat"] * 43


@capped
def test_a_run_stops_doubling_a_string():
    model = doubling("StringConcat", np.array(["a"], object))
    with pytest.raises(ResourceError, match=r'StringConcat "v24".*memory_limit'):
        graphkiln.load(model, memory_limit=10**7).run({"x": normal(1)})


@capped
def test_folding_has_one_budget_for_all_nodes():
    fills = " ".join(f"t{i} = Expand(w{i % 200}, s{i // 200})" for i in range(5000))
    weights = {f"w{i}": np.uint8(i) for i in range(200)}
    weights |= {f"s{i}": [2**18 - i] for i in range(25)}
    outputs = ", ".join(f"t{i}" for i in range(5000))
    model = parse(f"g () => ({outputs}) {{ {fills} }}", **weights)
    assert len(left_to_run(model)) == 5000 - 256


@capped
def test_folding_leaves_a_long_computation_to_the_run():
    text = "a = Expand(w, long) b = Expand(w, half) y = Conv(a, b)"
    model = one(text, w=np.float64(1), long=[1, 1, 2**18], half=[1, 1, 2**17])
    assert left_to_run(model) == ["Conv"]


@capped
def test_symbolic_sizes_stay_small():
    steps = " ".join(f"s{i} = Add(v{i}, b) v{i + 1} = Mul(s{i}, s{i})" for i in range(200))
    text = f"v0 = Shape<end = 1>(x) b = Shape<start = 1>(x) {steps} y = Identity(v200)"
    expected = 2
    for _ in range(200):
        expected = (expected + 3) ** 2 % 2**64
    y = graphkiln.load(one(text, "float[m, n] x")).run({"x": normal(2, 3)})["y"]
    assert y.view(np.uint64).tolist() == [expected]


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("threads", [1, 2])
@capped
def test_a_timeout_stops_one_long_node(optimize, threads):
    model, feeds = single("Conv", normal(1, 16, 8), normal(64, 16, 1024), pads=[2**19] * 2)
    loaded = graphkiln.load(model, optimize=optimize, threads=threads)
    with pytest.raises(ResourceError, match="the run passed its timeout"):
        loaded.run(feeds, timeout=0.1)
