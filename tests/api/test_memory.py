"""The memory plan, the limit, the caller's own output arrays, and external weights."""

import itertools
import os
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import assert_close, check, normal, parse, reference
from random_graphs import Graph
from random_steps import IMAGES, MOVES, POINTWISE, ROWS

import graphkiln

CHAIN = """g (float[?, ?] x) => (y) {
    a = Softmax(x)  b = Softmax(a)  c = Softmax(b)  y = ReduceSum<keepdims=0>(c) }"""
PAIR = "g (float[?] x) => (y, z) { y = Neg(x)  z = Identity(x) }"


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def kernels(model, feeds):
    return [row[1] for row in model._core.profile(model._executable.ordered(feeds))]


def random_graph(seed):
    g = Graph(seed)
    g.input("batch", g.pick([3, 16]), "height", g.pick(["width", 16]))
    g.grow(POINTWISE + MOVES + ROWS + IMAGES, 10)
    return g


@pytest.mark.parametrize("seed", range(40))
def test_live_buffers_never_overlap(seed):
    g = random_graph(seed)
    for stage in graphkiln.load(g.model()).memory_plan(g.feeds()).stages:
        placed = [(i, b) for i, b in enumerate(stage.buffers) if b.place == "arena"]
        assert stage.unpadded_lower_bound <= stage.lower_bound <= stage.arena
        assert all(b.offset + b.bytes <= stage.arena for _, b in placed)
        for (i, a), (_, b) in itertools.combinations(placed, 2):
            meet = a.first <= b.last and b.first <= a.last
            apart = a.offset + a.bytes <= b.offset or b.offset + b.bytes <= a.offset
            assert apart or not meet or (b.in_place_of == i and a.last == b.first)


@pytest.mark.parametrize("seed", range(60))
def test_following_new_shapes_equals_binding_them_afresh(seed):
    g = random_graph(seed)
    model = g.model()
    used = graphkiln.load(model)
    for _ in range(8):
        feeds = g.feeds()
        np.testing.assert_equal(used.run(feeds), graphkiln.load(model).run(feeds))


@pytest.mark.parametrize("seed", range(3))
def test_equal_branches_follow_their_own_shapes_in_any_thread(seed):
    branch = "s{0} = Softmax({0})  t{0} = Transpose(s{0})  y{0} = MatMul(t{0}, {0})  "
    branches = "".join(map(branch.format, "abc"))
    text = f"g (float[?, 8] a, float[?, 8] b, float[?, 8] c) => (ya, yb, yc) {{ {branches} }}"
    model, oracle = (graphkiln.load(parse(text), optimize=flag) for flag in (True, False))
    lengths = np.random.default_rng(seed).integers(2, 6, (3, 50, 3))
    pairs = []

    def work(rows):
        for row in rows:
            feeds = {n: normal(k, 8, seed=ord(n)) for n, k in zip("abc", row, strict=True)}
            pairs.append([list(m.run(feeds).values()) for m in (model, oracle)])

    threads = [threading.Thread(target=work, args=(rows,)) for rows in lengths]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(pairs) == 150
    for actual, expected in pairs:
        assert_close(actual, expected)


@pytest.mark.parametrize("optimize", [False, True])
def test_equal_sizes_follow_new_shapes_though_no_kernel_reads_the_first(optimize):
    text = """g (float[?] a, float[?] b, float[?] x) => (square, y) {
        n = Size(a)  m = Size(b)  area = Mul(n, n)  square = Cast<to=1>(area)
        i = Cast<to=7>(x)  y = Add(i, m) }"""
    model = graphkiln.load(parse(text), optimize=optimize)
    for n in range(70, 75):
        x = np.arange(n, dtype=np.float32)
        results = model.run({"a": x, "b": x, "x": x})
        assert (results["square"], results["y"].tolist()) == (n * n, list(range(n, 2 * n)))


@pytest.mark.parametrize("first", ["x", "w"])
def test_a_node_keeps_its_layout_when_another_that_shared_it_follows_new_axes(first):
    text = f"""g (float[3, 3, 3, 3] x, float[3, 3, 3, 3] w, int64[2] axes) => (other, y, z) {{
        other = ReduceSum({first}, axes)  y = ReduceSum(x, axes)  z = ReduceMax(x, fixed) }}"""
    model = graphkiln.load(parse(text, fixed=np.int64([0, 2])))
    x = normal(3, 3, 3, 3)
    for axes in [(0, 3), (0, 2), (1, 3), (2, 0), (3, 1)]:
        results = model.run({"x": x, "w": x, "axes": np.int64(axes)})
        assert_close(results["y"], x.sum(axes, keepdims=True))
        assert_close(results["z"], x.max((0, 2), keepdims=True))


def test_a_chain_runs_in_one_buffer():
    plan = graphkiln.load(parse(CHAIN)).memory_plan({"x": (100, 1000)})
    chain = [b for b in plan.buffers if b.value in ("a", "b", "c")]
    assert [(b.bytes, b.offset) for b in chain] == [(400_000, chain[0].offset)] * 3
    assert plan.arena == plan.lower_bound < 500_000


def test_branches_are_finished_one_at_a_time():
    made = "".join(f"a{i} = MatMul(x, w{i}) " for i in range(8))
    used = "".join(f"b{i} = MatMul(a{i}, v) " for i in range(8))
    text = f"g (float[64, 4] x) => (y) {{ {made} {used} y = Sum(b0, b1, b2, b3, b4, b5, b6, b7) }}"
    model = parse(text, v=normal(512, 4), **{f"w{i}": normal(4, 512, seed=i) for i in range(8)})
    check(model, {"x": normal(64, 4)})
    assert graphkiln.load(model, optimize=False).memory_plan().arena < 1.5 * 64 * 512 * 4


@pytest.mark.parametrize("seed", [0])
def test_a_thousand_live_values_are_planned(seed):
    parts = "".join(f"a{i} = Add(x, c{i}) " for i in range(1000))
    names = ", ".join(f"a{i}" for i in range(1000))
    text = f"g (float[?] x) => (y) {{ {parts} y = Concat<axis=0>({names}) }}"
    model = parse(text, **{f"c{i}": np.float32(i + 1) for i in range(1000)})
    check(model, {"x": normal(16, seed=seed)})
    assert graphkiln.load(model).memory_plan({"x": (16,)}).arena == 64_000


@pytest.mark.parametrize("seed", range(2))
def test_convolutions_write_straight_into_a_concat(seed):
    text = """g (float[?, 16, ?, 9] x) => (y) {
        a = Conv(x, u)  b = Relu(a)  c = Conv<pads=[0, 1, 0, 1]>(x, v)  d = Sigmoid(c)
        joined = Concat<axis=1>(b, d)  y = Conv(joined, w) }"""
    model = parse(text, u=normal(19, 16, 1, 1), v=normal(24, 16, 1, 3), w=normal(8, 43, 1, 1))
    loaded = graphkiln.load(model)
    for height in (5, 7, 3):
        feeds = {"x": normal(seed + 1, 16, height, 9)}
        assert_close(loaded.run(feeds)["y"], reference(model, feeds)[0])
    assert kernels(loaded, feeds) == ["copy", "conv", "conv", "conv", "copy"]


def test_memory_is_flat_over_changing_shapes_and_trim_returns_it():
    model = graphkiln.load(parse(CHAIN))
    x = np.ones((20_000, 400), np.float32)
    marks = []
    for step in range(2000):
        model.run({"x": x[: 1 + step % 499, :64].copy()})
        if step in (599, 1999):
            marks.append(resident_bytes())
    assert marks[1] - marks[0] < 1e6
    model.run({"x": x})
    full = resident_bytes()
    model.trim()
    assert full - resident_bytes() > 0.9 * x.nbytes
    assert_close(model.run({"x": x[:3]})["y"], np.array(3, np.float32))


def test_the_limit_refuses_a_run_and_spares_the_next():
    model = graphkiln.load(parse(CHAIN), memory_limit=1e6)
    with pytest.raises(graphkiln.ResourceError, match="memory_limit is 1000000"):
        model.run({"x": normal(300, 1000)})
    assert_close(model.run({"x": normal(200, 1000)})["y"], np.array(200, np.float32), 1e-4)


def test_the_limit_covers_weights_and_late_sizes_but_not_returned_results():
    product = parse("g (float[1, 512] x) => (y) { y = MatMul(x, w) }", w=normal(512, 512))
    with pytest.raises(graphkiln.ResourceError, match="memory_limit"):
        graphkiln.load(product, memory_limit=500_000)
    model = graphkiln.load(parse("g (float[?] x) => (y) { y = NonZero(x) }"), memory_limit=500_000)
    kept = [model.run({"x": np.ones(20_000, np.float32)})["y"] for _ in range(10)]
    assert kept[-1].shape == (1, 20_000)
    with pytest.raises(graphkiln.ResourceError, match="memory_limit"):
        model.run({"x": np.ones(100_000, np.float32)})


def test_an_idle_arena_makes_room_under_the_limit():
    text = """g (bool c, float[?] a, float[?] b) => (y, z) {
        y = If(c)<then_branch = t () => (r) { s = Softmax(a)  r = ReduceMax(s) },
                  else_branch = e () => (q) { q = ReduceMax(a) }>
        u = Softmax(b)  z = ReduceMax(u) }"""
    model = graphkiln.load(parse(text), memory_limit=6_000_000)
    large, small = np.zeros(2**20, np.float32), np.zeros(1, np.float32)
    assert model.run({"c": True, "a": large, "b": small})["y"] == 2**-20
    assert model.run({"c": False, "a": small, "b": large})["z"] == 2**-20


def test_results_stay_as_they_were_returned():
    model = graphkiln.load(parse(PAIR))
    kept = [model.run({"x": np.full(50_000, i, np.float32)})["y"] for i in range(4)][::2]
    for _ in range(4):
        model.run({"x": np.full(50_000, 9, np.float32)})
    assert [set(y) for y in kept] == [{0}, {-2}]


def test_outputs_go_to_the_callers_arrays():
    model = graphkiln.load(parse(PAIR))
    x, y, z = normal(3, 100)
    results = model.run({"x": x}, out={"y": y, "z": z})
    assert results["y"] is y
    np.testing.assert_equal(results, {"y": -x, "z": x})
    # The array may be an input.
    np.testing.assert_equal(model.run({"x": z}, out={"y": z}), {"y": -x, "z": x})


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"y": np.zeros(5, np.float32)}, r"but its array is float32 of shape \(5,\)"),
        ({"y": np.zeros(4)}, "but its array is float64"),
        ({"y": np.zeros(8, np.float32)[::2]}, "C-contiguous"),
        ({"y": np.frombuffer(bytes(16), np.float32)}, "writable"),
        ({"y": [0.0] * 4}, "not a NumPy array"),
        (np.zeros(4, np.float32), "must be a dict by name"),
        ({"w": np.zeros(4, np.float32)}, 'no output "w"'),
        (dict.fromkeys("yz", np.zeros(4, np.float32)), "overlap"),
    ],
)
def test_a_bad_output_array_is_named(out, message):
    with pytest.raises(graphkiln.InputError, match=message):
        graphkiln.load(parse(PAIR)).run({"x": normal(4)}, out=out)


def test_only_the_chosen_outputs_are_computed():
    text = "g (float[2] x, int64 i) => (y, z) { y = Neg(x)  z = Gather(x, i) }"
    model, feeds = graphkiln.load(parse(text)), {"x": normal(2), "i": np.array(7)}
    np.testing.assert_equal(model.run(feeds, ["y"]), {"y": -feeds["x"]})
    with pytest.raises(graphkiln.InputError, match="Gather"):
        model.run(feeds)


def test_external_weights_follow_a_caches_links_but_not_a_path_outside(tmp_path):
    weights = normal(200, 128)
    model = parse("g (float[1, 128] x) => (y) { y = Gemm<transB=1>(x, w) }", w=weights)
    tensor = model.graph.initializer[0]
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    (blobs / "weights").write_bytes(b"odd" + tensor.raw_data)
    for name, location in (("good", "data"), ("bad", "../../blobs/weights")):
        tensor.raw_data = b""
        onnx.external_data_helper.set_external_data(tensor, location, 3, weights.nbytes)
        tensor.ClearField("raw_data")
        (blobs / name).write_bytes(model.SerializeToString())
    for name, blob in (("good.onnx", "good"), ("bad.onnx", "bad"), ("data", "weights")):
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    x = normal(1, 128)
    assert_close(graphkiln.load(snapshot / "good.onnx").run({"x": x})["y"], x @ weights.T)
    with pytest.raises(graphkiln.ModelError, match="outside the model's folder"):
        graphkiln.load(snapshot / "bad.onnx")


@pytest.mark.parametrize(
    ("target", "is_allowed"),
    [
        ("hub/repository/snapshots/main/deeper/w", True),
        ("hub/blobs/ab/w", True),
        ("hub/repository/snapshots/main2/w", False),
        ("hub/repository/w", False),
        ("blobs/w", False),
    ],
)
def test_a_link_leaves_the_folder_only_for_a_caches_blobs(tmp_path, target, is_allowed):
    folder, target = tmp_path / "hub/repository/snapshots/main", tmp_path / target
    folder.mkdir(parents=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    model = parse("g () => (y) { y = Neg(w) }", w=normal(400))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="data")
    (folder / "data").rename(target)
    (folder / "data").symlink_to(target)
    if is_allowed:
        assert_close(graphkiln.load(folder / "m.onnx").run({})["y"], -normal(400))
    else:
        with pytest.raises(graphkiln.ModelError, match="a link that leads outside"):
            graphkiln.load(folder / "m.onnx")
