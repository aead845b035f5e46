"""Custom operators and kernels in Python."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import assert_close, normal, parse, reference

import graphkiln
from graphkiln import custom
from graphkiln.custom import Layout, Spec

X = normal(2, 3)


@pytest.fixture(params=["0", "1"], ids=["plain", "guarded"])
def define(request, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CHECK_MEMORY", request.param)
    made = []
    yield lambda schema: made.append(custom.define(schema)) or made[-1]
    for op in made:
        op.remove()


@pytest.fixture
def swap(define):
    """Leaves a + b in a, and the old a in b. `addresses` records where they were."""
    op = define("swap_(Tensor(a!) a, Tensor(b!) b) -> (Tensor(a!), Tensor(b!))")
    op.addresses = []

    @op.kernel
    def step(a, b):
        op.addresses.append((a.ctypes.data, b.ctypes.data))
        a[...], b[...] = a + b, a.copy()

    return op


@pytest.fixture
def twice(define):
    op = define("twice(Tensor x, *, float factor=2) -> Tensor")
    op.shape_rule(lambda x: x)
    return op


def times(x, factor, out):
    np.multiply(x, factor, out=out)


def model_of(body, outputs="y", **weights):
    return graphkiln.load(parse(f"g (float[N, 3] x) => ({outputs}) {{ {body} }}", **weights))


def run(model, x=X):
    return list(model.run({"x": x}).values())


def test_old_opsets_do_not_restate_an_operator_of_another_domain(define):
    op = define("shift(Tensor x, Tensor b, int axis=-1, int broadcast=0) -> Tensor")
    op.shape_rule(lambda x: x)
    op.kernel(lambda b, axis, out: out.fill(10 * axis + b.ndim))
    model = model_of("y = custom.shift <axis = 0, broadcast = 1> (x, b)", b=normal(2))
    assert_close(run(model), [np.ones_like(X)])


def test_a_shape_rule_keeps_free_sizes(define):
    op = define("stack(Tensor x, Tensor? y=None, int copies=2) -> (Tensor rows, Tensor count)")
    op.shape_rule(lambda x, copies: (Spec(x.dtype, (copies * x.shape[0], 3)), Spec(np.int64, ())))

    @op.kernel
    def tile(x, y, copies, rows, count):
        rows[...], count[...] = np.tile(x, (copies, 1)), y is None

    model = model_of("s, n = custom.stack <copies = 3> (x) y = Relu(s)", "y, n")
    graph = model._compiler.simplified()
    assert graph.outputs[0].shape == (graph.inputs[0].shape[0] * 3, 3)
    assert model._core.operator_types() == ["custom.stack", "graphkiln.Elementwise"]
    for x in (X, normal(5, 3), normal(0, 3), X):
        assert_close(run(model, x), [np.tile(x, (3, 1)).clip(0), np.array(1)])
    assert_close(run(model_of("y = custom.stack(x, x)")), [np.tile(X, (2, 1))])


@pytest.mark.parametrize(
    "rows",
    [
        lambda n: min(n, 4),
        lambda n: n.bit_length(),
        lambda n: (n | 0) // 3 + 2 - n // 9,
        lambda n: f"{n:d}" and min(round(n), 4),
    ],
)
def test_a_question_about_a_free_size_waits_for_the_run(twice, rows):
    twice.shape_rule(lambda x: Spec(x.dtype, (rows(x.shape[0]), 3)))
    twice.kernel(lambda x, out: np.copyto(out, x[:4]))
    model = model_of("t = custom.twice(x) y = Neg(t)")
    for x in (X, normal(9, 3)):
        assert_close(run(model, x), [-x[:4]])


def test_dead_values_are_overwritten_where_they_lie(swap):
    model = model_of("a = Neg(x) b = Abs(x) c, d = custom.swap_(a, b) y = Sub(c, d)")
    assert_close(run(model), [np.abs(X)])
    buffers = model.memory_plan({"x": X.shape}).buffers
    reused = {b.value: buffers[b.in_place_of].value for b in buffers if b.in_place_of is not None}
    assert reused == {"c": "a", "d": "b"}


def test_what_is_still_needed_is_copied_first(swap):
    x, w = X.copy(), normal(2, 3, seed=1)
    inputs_and_weights = model_of("y, z = custom.swap_(x, w)", "y, z", w=w)
    read_later = model_of("a = Neg(x) v = Identity(a) y, z = custom.swap_(a, a)", "y, z, v")
    view_read_later = model_of(
        "a = Neg(x) t = Transpose(a) b, c = custom.swap_(a, x) y = MatMul(t, b)"
    )
    for _ in range(2):
        assert_close(run(inputs_and_weights, x), [X + w, X])
        assert_close(run(read_later, x), [-2 * X, -X, -X])
        assert_close(run(view_read_later, x), [np.zeros((3, 3), np.float32)])
    assert_close(x, X, tolerance=0)


def test_state_is_updated_where_it_lies(swap):
    text = "g (float[1] a, float[1] b) => (c, d, seen) { c, d = custom.swap_(a, b) "
    text += "seen = Identity(c) }"
    model = graphkiln.load(parse(text, b=np.ones(1, np.float32)))
    for _ in range(2):
        session, start = model.session(state={"c": "a", "d": "b"}), np.zeros(1, np.float32)
        results = [session.run(feeds)["seen"] for feeds in ({"a": start}, {}, {}, {}, {})]
        assert np.ravel(results).tolist() == [1, 1, 2, 3, 5]
        assert start == 0
        assert len(set(swap.addresses[-5:])) == 1


def test_state_that_something_else_reads_is_copied(swap):
    text = "g (float[1] a, float[1] b) => (c, d, old) { c, d = custom.swap_(a, b) old = Sub(a, c) }"
    session = graphkiln.load(parse(text)).session(state={"c": "a", "d": "b"})
    assert session.run({"a": np.float32([2]), "b": np.float32([3])})["old"] == -3
    assert session.run({})["old"] == -2


def test_a_direct_call_returns_what_it_was_given(swap):
    a, b = np.asfortranarray(X), np.ones((4, 3), ">f4")[::2]
    results = swap(b=b, a=a)
    assert results[0] is a and results[1] is b
    assert_close([a, b.astype(np.float32)], [X + 1, X])


class Foreign:
    """A tensor of another library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_goes_both_ways_without_a_copy(swap, twice):
    a, b = X.copy(), X.copy()
    foreign = Foreign(a)
    assert swap(foreign, b)[0] is foreign
    assert swap.addresses == [(a.ctypes.data, b.ctypes.data)]
    seen = []
    twice.kernel(
        lambda x, out: (
            seen.append(x.ctypes.data) or times(np.from_dlpack(x), 2, np.from_dlpack(out))
        )
    )
    assert_close(run(model_of("y = custom.twice(x)")), [2 * X])
    assert seen == [X.ctypes.data]


def test_direct_calls_that_cannot_be_right(swap, twice):
    a, frozen = X.copy(), np.broadcast_to(X, X.shape)
    for call, message in [
        (lambda: swap(a), "missing a required argument: 'b'"),
        (lambda: swap(a, a[::-1]), "a and b are both written, but share memory"),
        (lambda: swap(a, frozen), "b is written in place, so it must be a writable array"),
        (lambda: swap(a, [1.0]), "must be a writable array"),
        (lambda: twice(a, 3), "too many positional arguments"),
        (lambda: twice(a, factor="3"), "factor must be of type float"),
    ]:
        with pytest.raises(graphkiln.InputError, match=message):
            call()


@pytest.mark.parametrize("alignment", [4, 64, 4096])
def test_a_kernel_gets_the_memory_that_it_asks_for(define, alignment):
    op = define("add_(Tensor(a!) x, Tensor w) -> (Tensor(a!), Tensor old)")
    op.shape_rule(lambda x: x)
    columns = Layout((1, 16), 64, alignment)

    @op.kernel(layouts=lambda: dict.fromkeys(("x", "w", "old"), columns), workspace=lambda: 100)
    def add(x, w, old, workspace):
        for array in (x, w, old):
            assert (array.strides, array.ctypes.data % alignment) == ((4, 64), 0)
        assert (workspace.size, w.flags.writeable) == (100, False)
        workspace[...], old[...] = 1, x
        x += w

    w = normal(2, 3, seed=1)
    model = model_of("a, b = custom.add_(x, w) y, c = custom.add_(a, b) z = Neg(c)", "y, z", w=w)
    assert_close(run(model), [2 * X + w, -X - w])
    buffers = {b.value: b for b in model.memory_plan({"x": X.shape}).buffers}
    assert buffers["a"].bytes == buffers["b"].bytes == 256
    assert_close(list(op(X.copy(), w)), [X + w, X])


def test_the_first_kernel_that_applies_runs(twice):
    twice.kernel(lambda out: out.fill(1), applies=lambda x: x.shape[0] == 1)
    twice.kernel(times, applies=lambda x: x.shape[0] == 2)
    model = model_of("y = custom.twice <factor = 3.0> (x)")
    assert_close(run(model) + run(model, X[:1]), [3 * X, np.ones_like(X[:1])])
    with pytest.raises(graphkiln.UnsupportedError, match=r"no kernel .* float32 \(5, 3\)"):
        run(model, normal(5, 3))


def test_a_kernel_for_a_built_in_operator(define):
    op = define("onnx::LeakyRelu(Tensor x) -> Tensor")
    op.kernel(lambda out: out.fill(7), applies=lambda x: x.dtype == np.float32 and x.shape[0] == 2)
    body = "a = Neg(x) b = LeakyRelu(a) y = Neg(b)"
    model, other = model_of(body), normal(4, 3)
    assert_close(run(model), [np.full_like(X, -7)])
    assert_close(run(model, other), [np.minimum(other, other / 100)])
    assert_close(op(X), np.full_like(X, 7))
    # Where it cannot apply, or does not know an attribute, the node is fused as ever.
    fixed = parse(f"g (float[4, 3] x) => (y) {{ {body} }}")
    for untouched in (graphkiln.load(fixed), model_of(body.replace("(a)", "<alpha = 0.5> (a)"))):
        assert untouched._core.operator_types() == ["graphkiln.Elementwise"]
    assert_close(reference(model.to_onnx(), {"x": other}), run(model, other))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("onnx::Gemm(Tensor a) -> Tensor", "Gemm is a composite"),
        ("onnx::Nope(Tensor a) -> Tensor", "not a built-in operator"),
        ("com.microsoft::Gelu(Tensor a) -> Tensor", "cannot be declared again"),
    ],
)
def test_what_cannot_be_defined(schema, message):
    with pytest.raises(graphkiln.InputError, match=message):
        custom.define(schema)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = custom.twice(x, x)", "it has 2 inputs, but takes 1"),
        ("y = custom.twice()", "its input 'x' is missing"),
        ("y, z = custom.twice(x)", "it has 2 outputs, but gives 1"),
        ("y = custom.twice <factr = 1.0> (x)", "its schema has no attribute 'factr'"),
        ('y = custom.twice <factor = "a"> (x)', "factor must be of type float"),
    ],
)
def test_a_node_that_breaks_its_schema(twice, body, message):
    with pytest.raises(graphkiln.ModelError, match=f'custom.twice "y": {message}'):
        model_of(body)


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (lambda out: 1 // 0, {}, 'custom.twice "y": kernel <lambda>: ZeroDivisionError'),
        (lambda x, out: 2 * x, {}, "must write into the arrays"),
        (lambda x, out: x.fill(0), {}, "read-only"),
        (times, {"layouts": lambda: {"out": Layout((1, 1))}}, "overlap"),
        (times, {"layouts": lambda: {"out": Layout((1,))}}, "do not fit the shape"),
        (times, {"layouts": lambda: {"out": Layout(size=5)}}, "the size 5 does not fit"),
        (times, {"layouts": lambda: {"out": Layout(alignment=48)}}, "not a power of two"),
        (times, {"layouts": lambda: {"y": Layout()}}, "none of its tensors"),
        (times, {"workspace": lambda: -1}, "a workspace of -1 bytes"),
        (times, {"workspace": 100}, "100 must be a function"),
        (times, {"layouts": lambda: {"out": (3, 1)}}, "must be a dict of Layouts"),
        (lambda x: None, {}, "must take out, and write its result there"),
        (lambda y: None, {}, "takes y, which is not one of x, factor, out, workspace"),
    ],
)
def test_a_kernel_that_is_wrong(twice, kernel, options, message):
    with pytest.raises(graphkiln.Error, match=message):
        twice.kernel(kernel, **options)
        run(model_of("y = custom.twice(x)"))


@pytest.mark.parametrize("spec", [Spec("M8[s]", (1,)), Spec("f", (1,) * 33), Spec("f", (2**63,))])
def test_a_result_that_no_tensor_can_be(twice, spec):
    twice.shape_rule(lambda: spec)
    for attempt in (lambda: twice(X), lambda: model_of("y = custom.twice(x)")):
        with pytest.raises(graphkiln.Error, match="a result cannot have"):
            attempt()


def test_a_direct_call_that_is_too_large(twice):
    twice.kernel(times, workspace=lambda: 2**55)
    with pytest.raises(graphkiln.ResourceError, match="twice"):
        twice(X)


@pytest.mark.parametrize("error", [RuntimeError("no"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("stage", ["rule", "applies", "kernel"])
def test_the_model_and_its_state_survive_an_exception(twice, stage, error):
    failing = set()

    def passing(here, result):
        if here in failing:
            raise error
        return result

    twice.shape_rule(lambda x: passing("rule", x))
    twice.kernel(
        lambda x, out: passing("kernel", times(x, 2, out)), applies=lambda: passing("applies", True)
    )
    text = """g (float[?, 3] x, float[?, 3] past) => (present, y) {
        present = Concat<axis=0>(past, x)  y = custom.twice(present) }"""
    session = graphkiln.load(parse(text)).session({"present": "past"})
    for step in range(1, 5):
        failing.add(stage)
        with pytest.raises(graphkiln.Error if isinstance(error, Exception) else type(error)):
            session.run({"x": normal(5, 3)})
        failing.clear()
        assert_close(session.run({"x": X})["y"], np.tile(2 * X, (step, 1)), tolerance=0)


def test_a_shape_rule_refuses_inputs_in_the_run(twice):
    twice.shape_rule(lambda x: Spec(x.dtype, (custom.same(x.shape[0], 2, "the rows"), 3)))
    model = model_of("y = custom.twice(x)")
    assert model.outputs["y"].shape == (2, 3)
    with pytest.raises(graphkiln.InputError, match="the rows must be equal, but are 4 and 2"):
        run(model, normal(4, 3))


def test_a_model_keeps_the_operator_that_it_was_loaded_with(twice, define):
    twice.kernel(times)
    model = model_of("y = custom.twice(x)")
    define("twice(Tensor other) -> Tensor").remove()
    assert_close(run(model), [2 * X])
    with pytest.raises(graphkiln.UnsupportedError, match="not supported"):
        model_of("y = custom.twice(x)")


def test_a_model_is_not_written_by_a_later_shape_rule(twice, tmp_path):
    twice.kernel(times)
    model, other = model_of("t = custom.twice(x) y = Shape<start = 1>(t)"), model_of("y = Neg(x)")
    twice.shape_rule(lambda x: Spec(x.dtype, (1, 9)))
    for write in (model.save, model.to_onnx):
        with pytest.raises(graphkiln.InputError, match=r"custom\.twice has been defined anew"):
            write(tmp_path / "m")
    assert run(model) == [3]
    assert_close(run(graphkiln.load(other.to_onnx())), [-X])


def test_an_array_that_a_kernel_keeps_stays_readable(twice):
    kept = []
    twice.kernel(lambda x, out: kept.append(x) or out.fill(0))
    run(model_of("a = Neg(x) b = custom.twice(a) y = Neg(b)"), normal(1 << 18, 3))
    gc.collect()
    assert len(kept[0].tobytes()) == 12 << 18


def test_many_threads_and_bodies(twice):
    twice.kernel(times)
    model = model_of(
        """y = Loop(n, "", x) <body = b (i, go, h) => (more, next) {
            more = Identity(go) next = custom.twice(h) }>""",
        n=3,
    )
    inputs = [normal(rows % 7 + 1, 3) for rows in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda x: run(model, x)[0], inputs)), [8 * x for x in inputs])


def test_it_is_saved_and_exported_as_its_node(twice, tmp_path):
    twice.kernel(times)
    model = model_of("y = custom.twice <factor = 5.0> (x)")
    model.save(tmp_path / "m.kiln")
    for source in (tmp_path / "m.kiln", model.to_onnx()):
        assert_close(run(graphkiln.load(source)), [5 * X])
