"""Where values live, where nodes run, and what is recorded."""

import ctypes
import gc
import signal

import hidden_operators
import numpy as np
import pytest
from harness import assert_close, normal, parse, single
from on_device import agree

import graphkiln

NATIVE = ["Add", "Cast", "Gemm", "Mul", "Relu"]


def network():
    return parse(
        """g (float[n, 64] x) => (y) {
            a = MatMul(x, w)
            b = Add(a, bias)
            c = Relu(b)
            y = MatMul(c, v)
        }""",
        w=normal(64, 96),
        bias=normal(96),
        v=normal(96, 3),
    )


def launched():
    return {name for name, _ in hidden_operators.launched}


def test_only_inputs_and_outputs_cross_in_a_run(device, counters):
    before = counters.uploaded_bytes
    model = graphkiln.load(network(), device=device)
    assert counters.uploaded_bytes - before == 4 * (64 * 96 + 96 + 96 * 3)
    for rows in (5, 2, 5):
        x = normal(rows, 64)
        counters.uploaded_bytes = counters.downloaded_bytes = 0
        y = model.run({"x": x})["y"]
        assert (counters.uploaded_bytes, counters.downloaded_bytes) == (x.nbytes, y.nbytes)


def test_a_steady_run_allocates_nothing_and_a_dead_model_holds_nothing(device, counters):
    gc.collect()
    held = counters.live_bytes
    model = graphkiln.load(network(), device=device)
    model.run({"x": normal(5, 64)})
    allocations = counters.allocations
    results = model.run({"x": normal(5, 64)})
    assert counters.allocations == allocations
    del model
    assert counters.live_bytes == held
    assert results["y"].shape == (5, 3)


def test_intermediates_share_the_arena(device, counters):
    steps = " ".join(f"x{i + 1} = Sin(x{i})" for i in range(20))
    model = graphkiln.load(parse(f"g (float[1024] x0) => (x20) {{ {steps} }}"), device=device)
    gc.collect()
    before = counters.live_bytes
    model.run({"x0": normal(1024)})
    assert counters.live_bytes - before == 2 * 4096


def test_replays_see_new_inputs_and_new_arenas(device, counters):
    native, model = graphkiln.load(network()), graphkiln.load(network(), device=device)
    counters.replays = 0
    for seed, rows in enumerate([2, 2, 2, 2, 500, 2, 2, 2, 2]):
        feeds = {"x": normal(rows, 64, seed=seed)}
        assert_close(model.run(feeds)["y"], native.run(feeds)["y"])
    assert counters.replays >= 4


def test_ctrl_c_stops_a_run_that_is_being_recorded(device, hidden_library, counters):
    model, feeds = graphkiln.load(network(), device=device), {"x": normal(2, 64)}
    expected = model.run(feeds)["y"]
    ctypes.c_int.in_dll(ctypes.CDLL(hidden_library), "hidden_signal").value = signal.SIGINT
    with pytest.raises(KeyboardInterrupt):
        model.run(feeds)
    counters.replays = 0
    assert_close(model.run(feeds)["y"], expected)
    assert counters.replays == 1


def test_calls_into_aten_are_not_recorded(device, equip, counters):
    equip(only=NATIVE, slots={name: [8] for name in NATIVE})
    counters.replays = 0
    agree(network(), {"x": normal(2, 64)}, device)
    assert counters.replays == 0


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("ArgMax", [], {"select_last_index": 1}),
        ("CumSum", [np.int64(0)], {"reverse": 1}),
        ("DequantizeLinear", [normal(2)], {"axis": 0, "block_size": 1 << 39, "constant": [1]}),
    ],
)
def test_a_load_costs_nothing_for_each_element_of_an_input(op_type, operands, attributes, device):
    model, _ = single(op_type, np.ones(2, np.int8), *operands, opset=21, **attributes)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1 << 40
    assert [where for _, where, _ in graphkiln.load(model, device=device).placement] == [device]


def test_a_full_device_is_an_error(device):
    model, feeds = single("Add", normal(1 << 15, 1), normal(1 << 14))
    loaded = graphkiln.load(model, device=device)
    with pytest.raises(graphkiln.ResourceError, match="bytes on the device: out of memory"):
        loaded.run(feeds)
    assert loaded.run({"x0": normal(2, 1), "x1": normal(3)})["y0"].shape == (2, 3)


@pytest.mark.parametrize(
    ("only", "op_type", "shapes"),
    [
        (NATIVE, "Sub", [(3, 4), (4,)]),
        (NATIVE, "GlobalAveragePool", [(2, 3, 4, 5)]),
        (NATIVE, "Conv", [(2, 3, 6, 5), (4, 3, 3, 2), (4,)]),
        (NATIVE, "LeakyRelu", [(9,)]),
        (["Gemm", "Add"], "Transpose", [(2, 3, 4)]),
        (["Gemm"], "Transpose", [(2, 3, 4)]),
        (["Matmul"], "MatMul", [(2, 3, 4), (4, 5)]),
        (["ThnnConv2d"], "Conv", [(2, 3, 6, 5), (4, 3, 3, 2), (4,)]),
        ([*NATIVE, "Exp", "Amax", "Reciprocal"], "Softmax", [(3, 7)]),
        ([*NATIVE, "Exp", "Div"], "Gelu", [(3, 7)]),
        ([*NATIVE, "Pow", "Div"], "LayerNormalization", [(3, 7), (7,), (7,)]),
    ],
)
def test_what_is_missing_is_made_of_what_is_there(only, op_type, shapes, device, equip):
    equip(only=only)
    attributes = {"approximate": "tanh"} if op_type == "Gelu" else {}
    agree(*single(op_type, *(normal(*s) for s in shapes), opset=20, **attributes), device)
    assert launched() <= set(only)


def mixed():
    return parse(
        """g (float[n, 4] x) => (y, where) {
            [first] a = Relu(x)
            [bend] b = Erf(a)
            [again] c = Erf(b)
            [find] where = NonZero(c)
            [last] y = Add(c, a)
        }"""
    )


def test_a_refusal_lists_nodes_and_operators(device, equip):
    equip(only=NATIVE)
    with pytest.raises(graphkiln.UnsupportedError) as refusal:
        graphkiln.load(mixed(), device=device)
    assert str(refusal.value).splitlines() == [
        "3 of 5 nodes cannot run on hidden:",
        '  NonZero "find": Graphkiln cannot express NonZero in InfiniOps operators',
        '  Erf "bend", Erf "again": it needs InfiniOps\' Erf (float32)',
        'Pass fallback="cpu" to run these nodes on the CPU.',
    ]


def test_fallback_reports_where_each_node_went(device, equip):
    equip(only=NATIVE)
    model = agree(mixed(), {"x": normal(3, 4)}, device, fallback="cpu")
    assert {p.node: p.device for p in model.placement} == {
        'Relu "first"': "hidden",
        'Erf "bend"': "cpu",
        'Erf "again"': "cpu",
        'NonZero "find"': "cpu",
        'Add "last"': "hidden",
    }
    assert all(bool(p.reason) == (p.device == "cpu") for p in model.placement)
    assert launched() == {"Relu", "Add"}


def test_arithmetic_on_shapes_needs_no_operator(device, equip):
    equip(only=["Relu"])
    model = parse(
        """g (float[n, m] x) => (y) {
            s = Shape(x)
            t = Mul(s, scale)
            u = Div(t, cut)
            r = Relu(x)
            y = Reshape(r, u)
        }""",
        scale=np.array([2, 1]),
        cut=np.array([1, 2]),
    )
    agree(model, {"x": normal(3, 4)}, device)


def test_bodies_run_on_the_device(device):
    model = parse(
        """g (float[3] x, bool flag) => (y) {
            y = If(flag) <then_branch = a () => (p) { p = Sin(x) },
                          else_branch = b () => (q) { q = Cos(x) }>
        }"""
    )
    agree(model, {"x": normal(3), "flag": np.array(False)}, device)
    assert launched() == {"Cos"}


def test_strings_are_refused(device):
    model, _ = single("Transpose", np.array([["a", "b"]], object))
    with pytest.raises(graphkiln.UnsupportedError, match="cannot hold string"):
        graphkiln.load(model, device=device)


@pytest.mark.parametrize("saved_on", ["cpu", "hidden"])
def test_a_compiled_file_opens_on_either_side(saved_on, device, tmp_path):
    graphkiln.load(network(), device=saved_on).save(tmp_path / "model.kiln")
    agree(tmp_path / "model.kiln", {"x": normal(3, 64)}, device)
    assert launched() == {"Addmm", "Gemm", "Relu"}


def test_a_session_carries_a_growing_state(device):
    model = parse(
        """g (float[1, 4] x, float[n, 4] past) => (y, present) {
            row = Relu(x)
            present = Concat<axis = 0>(past, row)
            y = MatMul(present, w)
        }""",
        w=normal(4, 2),
    )
    native, session = (
        graphkiln.load(model, device=where).session(state={"present": "past"})
        for where in ("cpu", device)
    )
    for step in range(6):
        feeds = {"x": normal(1, 4, seed=step)} | ({} if step else {"past": normal(2, 4)})
        assert_close(session.run(feeds)["y"], native.run(feeds)["y"])
    session.truncate(3)
    native.truncate(3)
    assert_close(session.run(feeds)["y"], native.run(feeds)["y"])
    session.reset()
    assert session.run(feeds)["y"].shape == (1, 2)
