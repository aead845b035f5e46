import numpy as np
import onnx.parser
import pytest
from harness import assert_close, check, normal, parse

import graphkiln

TRUE, FALSE = np.array(True), np.array(False)


def floats(*values):
    return np.array(values, np.float32)


def count(value):
    return np.array(value, np.int64)


def test_branches_alone_may_read_an_initializer():
    model = parse(
        """g (bool c, float[2] x) => (y) {
            y = If<then_branch = t () => (a) { a = Add(x, w) },
                   else_branch = e () => (b) { b = Sub(x, w) }>(c)
        }""",
        w=floats(1, 2),
    )
    check(model, {"c": FALSE, "x": floats(5, 5)}, [floats(4, 3)])
    check(model, {"c": TRUE, "x": floats(5, 5)}, [floats(6, 7)])


@pytest.mark.parametrize("condition", [FALSE, TRUE])
def test_branches_may_differ_in_rank_and_return_outer_values(condition):
    model = parse(
        """g (bool c, float[n, 3] x) => (y, z) {
            p, q = If<then_branch = t () => (x, x) {},
                      else_branch = e () => (b, w) { b = ReduceSum<keepdims = 0>(x) }>(c)
            y = Neg(p)
            z = Shape(q)
        }""",
        w=normal(5, 3),
    )
    x = normal(2, 3)
    expected = [-x, count([2, 3])] if condition else [np.array(-x.sum()), count([5, 3])]
    check(model, {"c": condition, "x": x}, expected)


def test_a_condition_known_at_load_leaves_only_its_branch():
    model = parse(
        """g (float[n, 3] x) => (y) {
            width = Shape<start = 1>(x)
            c = Equal(width, three)
            y = If<then_branch = t () => (a) { a = Neg(x) },
                   else_branch = e () => (b) { b = Unheard(x) }>(c)
        }""",
        three=count([3]),
    )
    assert graphkiln.load(model, optimize=False)._core.operator_types() == ["Neg"]
    check(model, {"x": normal(2, 3)}, [-normal(2, 3)])


def test_an_impossible_branch_fails_only_when_taken():
    model = graphkiln.load(
        parse(
            """g (bool c, float[2, 3] x) => (y) {
                y = If<then_branch = t () => (a) { a = Neg(x) },
                       else_branch = e () => (b) { b = Squeeze(x, axes) }>(c)
            }""",
            axes=count([0]),
        )
    )
    assert model.outputs["y"].shape == (2, 3)
    with pytest.raises(graphkiln.InputError, match=r'If "y".*Squeeze "b"'):
        model.run({"c": FALSE, "x": normal(2, 3)})
    np.testing.assert_array_equal(model.run({"c": TRUE, "x": normal(2, 3)})["y"], -normal(2, 3))


GROWING = """g (int64 n, float[1, 2] x, float[3] fixed) => (grown, kept, sizes) {
    grown, kept, sizes = Loop<body = b (int64 i, bool c, float[] a, float[] k) => (go, b, l, s) {
        go = Identity(c)
        b = Concat<axis = 0>(a, x)
        l = Add(k, k)
        s = Size(a)
    }>(n, , x, fixed)
}"""


@pytest.mark.parametrize("trips", [-1, 0, 1, 40])
def test_a_carried_value_may_grow(trips):
    x, fixed, done = normal(1, 2), normal(3), max(trips, 0)
    expected = [np.tile(x, (done + 1, 1)), fixed * 2.0**done, 2 * np.arange(1, done + 1)]
    check(parse(GROWING), {"n": count(trips), "x": x, "fixed": fixed}, expected)


def test_sizes_that_a_loop_keeps_stay_known():
    shapes = [spec.shape for spec in graphkiln.load(parse(GROWING)).outputs.values()]
    assert shapes == [(None, 2), (3,), (None,)]


@pytest.mark.parametrize("trips", [0, 1, 2, 3, 4])
def test_a_change_of_shape_may_take_several_iterations_to_spread(trips):
    model = parse(
        """g (int64 n, float[2] x) => (size) {
            p, q, r, size = Loop<body = b (i, c, a1, a2, a3) => (c, a2, a3, next, s) {
                next = Unsqueeze(a3, axes)
                shape = Shape(a1)
                s = Size(shape)
            }>(n, , x, x, x)
        }""",
        axes=count([0]),
    )
    check(model, {"n": count(trips), "x": normal(2)}, [count([1, 1, 1, 2][:trips])])


@pytest.mark.parametrize("counter", ["int64", "int64[1]"])
def test_nested_loops_with_a_condition_and_captures(counter):
    model = parse(
        f"""g (bool go, float x, float limit, int64 n) => (y, steps) {{
            y, steps = Loop<body = outer ({counter} i, bool c, float a) => (more, b, j) {{
                b = Loop<body = inner (int64 k, bool d, float u) => (e, v) {{
                    e = Identity(d)
                    v = Add(u, x)
                }}>(n, c, a)
                more = Less(b, limit)
                j = Identity(i)
            }}>("", go, x)
        }}"""
    )
    x, limit = np.array(1, np.float32), np.array(20, np.float32)
    check(model, {"go": TRUE, "x": x, "limit": limit, "n": count(3)})


def test_a_loop_may_slice_by_its_counter():
    model = parse(
        """g (int64 n, float[n, 4] x) => (rows) {
            rows = Loop<body = b (i, c) => (c, y) {
                start = Unsqueeze(i, zero)
                end = Add(start, one)
                row = Slice(x, start, end)
                y = Neg(row)
            }>(n)
        }""",
        zero=count([0]),
        one=count([1]),
    )
    x = normal(40, 4)
    check(model, {"n": count(40), "x": x}, [-x[:, None]])
    with pytest.raises(graphkiln.InputError, match=r"\(1, 4\) in one iteration and \(0, 4\)"):
        graphkiln.load(model).run({"n": count(41), "x": x})


SCAN = """g (float[2] start, float[a, b] x, float[c, d] z) => (total, sums, products) {{
    total, sums, products = Scan<num_scan_inputs = 2, {}, body = b (s, u, v) => (t, r, p) {{
        t = Add(s, u)
        r = Identity(t)
        p = Mul(v, start)
    }}>(start, x, z)
}}"""


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("scan_input_directions = [1, 0]", (5, 2)),
        ("scan_input_axes = [-1, 0], scan_output_axes = [0, -1]", (2, 5)),
        ("scan_output_directions = [1, 1], scan_output_axes = [1, 0]", (5, 2)),
    ],
)
def test_scan_axes_and_directions(attributes, shape):
    feeds = {"start": normal(2), "x": normal(*shape), "z": normal(5, 2, seed=1)}
    check(parse(SCAN.format(attributes)), feeds)


def test_scan_of_nothing_and_of_unequal_lengths():
    model = parse(SCAN.format("scan_input_axes = [0, 0]"))
    start, nothing = normal(2), normal(0, 2)
    check(model, {"start": start, "x": nothing, "z": nothing}, [start, nothing, nothing])
    with pytest.raises(graphkiln.InputError, match="lengths of its scanned inputs"):
        graphkiln.load(model).run({"start": start, "x": normal(3, 2), "z": normal(4, 2)})


def check_saved(model, feeds, expected, folder):
    check(model, feeds, expected)
    graphkiln.load(model).save(folder / "model.kiln")
    for source in (folder / "model.kiln", graphkiln.load(model).to_onnx()):
        assert_close(list(graphkiln.load(source).run(feeds).values()), expected)


BRANCHES = "then_branch = t () => (p) { p = Neg(x) }, else_branch = e () => (x) {}"


@pytest.mark.parametrize(
    ("declared", "nodes", "item"),
    [
        ("float[2]", "z = Neg(x)", (2,)),
        ("float[k]", "z = Concat<axis = 0>(x, a)", (4,)),
        ("float[7]", "z = Neg(a)", (2,)),
        ("float[k]", f"z = If<{BRANCHES}>(c)", (2,)),
        ("float[j, k]", "z = Expand(x, sizes)", (3, 2)),
        # Only the declaration tells these.
        ("float[2]", "keep = Equal(x, x) z = Compress(x, keep)", (2,)),
        ("float[2]", "z = SequenceAt(s, i)", (2,)),
        ("float[k]", "z = SequenceAt(s, i)", (0,)),
    ],
)
def test_a_loop_with_no_trips_keeps_the_shape_of_an_item(declared, nodes, item, tmp_path):
    model = parse(
        f"""g (int64 n, float[w] x, int64[2] sizes) => (y) {{
            s = SplitToSequence(x, two)
            last, y = Loop<body = b (int64 i, bool c, float[w] a) => (c, a, {declared} z) {{
                {nodes}
            }}>(n, , x)
        }}""",
        two=count(2),
    )
    feeds = {"n": count(0), "x": normal(2), "sizes": count([3, 1])}
    check_saved(model, feeds, [np.zeros((0, *item), np.float32)], tmp_path)
    one = graphkiln.load(model).run(feeds | {"n": count(1)})["y"]
    assert one.shape == (1, *(size or 2 for size in item))


@pytest.mark.parametrize("steps", [0, 2])
def test_a_scan_of_nothing_keeps_the_shape_of_an_item(steps, tmp_path):
    model = parse(
        """g (float[n, w] x) => (y, z) {
            y, z = Scan<num_scan_inputs = 1, scan_output_axes = [-1, 1],
                        body = b (float[w] u) => (float[w] p, float[3] q) {
                p = Neg(u)
                keep = Equal(u, u)
                q = Compress(u, keep)
            }>(x)
        }"""
    )
    x = normal(steps, 3)
    check_saved(model, {"x": x}, [-x.T, x.T], tmp_path)


def test_scan_of_opset_8_has_a_batch_axis():
    model = parse(
        """g (float[3, 2] start, float[3, 4, 2] x, float[2] w) => (total, sums) {
            total, sums = Scan<num_scan_inputs = 1, directions = [1], body = b (s, u) => (t, r) {
                t = Add(s, u)
                r = Mul(t, w)
            }>("", start, x)
        }""",
        opset=8,
    )
    check(model, {"start": normal(3, 2), "x": normal(3, 4, 2), "w": normal(2)})


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("If<then_branch = t () => (x) {}>(c)", '"else_branch" is missing'),
        ("If<then_branch = t () => (x) {}, else_branch = e () => (x) {}>(x)", "type float32"),
        ("If<then_branch = t () => () {}, else_branch = e () => (x) {}>(c)", "gives 0 outputs"),
        ("If<then_branch = t () => (gone) {}, else_branch = e () => (x) {}>(c)", '"gone"'),
        ("Loop<body = b (i) => (c, x) {}>(n, c)", "has 1 inputs, but is given 2"),
        ("Loop<body = b (i, d, a) => (d) {}>(n, c, x)", "gives 1 outputs"),
        ("Loop(n, c, x)", '"body" is missing'),
        ("Scan<num_scan_inputs = 2, body = b (a) => (a) {}>(x)", "num_scan_inputs is 2"),
        ("Scan<num_scan_inputs = 1, body = b (a) => (a) {}>(n)", "axis"),
        ("Neg<body = b () => (x) {}>(x)", "takes no graph"),
    ],
)
def test_malformed_control_flow(node, message):
    with pytest.raises(graphkiln.ModelError, match=message):
        graphkiln.load(parse(f"g (bool c, int64 n, float[2] x) => (y) {{ y = {node} }}"))


def with_functions(graph, *functions):
    header = '<domain: "local", opset_import: ["": {}, "local": 1]> {}'
    return onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18, "local": 1]>'
        + graph
        + "".join(header.format(*function) for function in functions)
    )


def test_function_attributes_defaults_and_left_out_inputs():
    model = with_functions(
        """g (float[n] x, float top) => (y, z) {
            y = local.Outer<slope = 0.5>(x, top)
            z = local.Outer(x)
        }""",
        (18, "Outer <slope> (a, b) => (c) { c = local.Inner<alpha: float = @slope>(a, b) }"),
        (
            18,
            """Inner <alpha: float = 0.25> (x, most) => (z) {
                y = LeakyRelu<alpha: float = @alpha>(x)
                z = Clip(y, , most)
            }""",
        ),
    )
    feeds = {"x": floats(-4, 8), "top": np.array(6, np.float32)}
    check(model, feeds, [floats(-2, 6), floats(-1, 8)])


def test_a_function_keeps_its_own_opset_and_its_bodies_see_its_attributes():
    model = with_functions(
        "g (bool c, float[2, 3, 4] x) => (y) { y = local.F<along = 1>(c, x) }",
        (
            11,
            """F <along> (c, x) => (y) {
                y = If<then_branch = t () => (a) { a = Softmax<axis: int = @along>(x) },
                       else_branch = e () => (x) {}>(c)
            }""",
        ),
    )
    ones = np.ones((2, 3, 4), np.float32)
    check(model, {"c": TRUE, "x": ones}, [ones / 12])


def test_function_overloads():
    model = with_functions(
        "g (float[n] x) => (y, z) { y = local.F(x) z = local.F(x) }",
        (18, "F (x) => (y) { y = Neg(x) }"),
        (18, "F (x) => (y) { y = Abs(x) }"),
    )
    with pytest.raises(graphkiln.ModelError, match="defined twice"):
        graphkiln.load(model)
    model.functions[1].overload = model.graph.node[1].overload = "size"
    check(model, {"x": floats(-1, 2)}, [floats(1, -2), floats(1, 2)])


def test_the_standard_s_body_stands_in_inside_a_function():
    model = with_functions(
        "g (float[1, 2, 3, 4] x) => (y) { y = local.F<factor = 0.0>(x) }",
        (
            '23, "ai.onnx.preview": 1',
            """F <factor> (x) => (y) {
                y = ai.onnx.preview.FlexAttention<scale: float = @factor>(x, x, x)
            }""",
        ),
    )
    x = normal(1, 2, 3, 4)
    check(model, {"x": x}, [np.repeat(x.mean(2, keepdims=True), 3, 2)])
