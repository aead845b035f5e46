"""State, bodies and later segments keep values on the device, and decoding reuses its work."""

import gc

import numpy as np
import pytest
from harness import assert_close, normal, parse
from on_device import agree

import graphkiln

HEADS, SHARED, SIZE, WORDS, LAYERS = 4, 2, 8, 50, 2
WIDTH = HEADS * SIZE
ROUNDED_TO = 128

EXPORTED = """
    one = Constant<value_int = 1>()  zero = Constant<value_int = 0>()
    held1 = Shape<start = 2, end = 3>(past_key_0)  held = Squeeze(held1)
    new1 = Shape<start = 1>(ids)  new = Squeeze(new1)  total = Add(held, new)
    places = Range(zero, total, one)  own = Range(held, total, one)  rows = Unsqueeze(own, second)
    causal = LessOrEqual(places, rows)  kept = Cast<to = 9>(mask)  kept4 = Unsqueeze(kept, middle)
    seen = And(causal, kept4)  bias = Where(seen, nothing, lowest)"""
CONCAT = """
    present_key_# = Concat<axis = 2>(past_key_#, kh#)
    present_value_# = Concat<axis = 2>(past_value_#, vh#)"""
# Each layer's attention, from q#, k# and v# to a#.
ATTENTION = {
    "concat": CONCAT
    + """
    keys# = Transpose<perm = [0, 1, 3, 2]>(present_key_#)  scores# = MatMul(qh#, keys#)
    biased# = Add(scores#, bias)  weights# = Softmax(biased#)
    heads# = MatMul(weights#, present_value_#)
    tokens# = Transpose<perm = [0, 2, 1, 3]>(heads#)  a# = Reshape(tokens#, joined)""",
    "standard": f"""
    a#, present_key_#, present_value_# = Attention
        <q_num_heads = {HEADS}, kv_num_heads = {SHARED}, is_causal = 1>
        (q#, k#, v#, "", past_key_#, past_value_#)""",
    "group-query": f"""
    a#, present_key_#, present_value_# = com.microsoft.GroupQueryAttention
        <num_heads = {HEADS}, kv_num_heads = {SHARED}, do_rotary = 1>
        (q#, k#, v#, past_key_#, past_value_#, last, all, cos, sin)""",
}
PROLOGUES = {
    "concat": EXPORTED,
    "standard": "",
    "group-query": """
    ones = ReduceSum<keepdims = 0>(mask, second)  less = Sub(ones, second)
    last = Cast<to = 6>(less)  width = Shape<start = 1>(mask)  scalar = Squeeze(width)
    all = Cast<to = 6>(scalar)""",
}


def decoder(form):
    """As PyTorch exports it, with the standard's Attention, or as onnxruntime-genai builds it."""
    shared = HEADS if form == "concat" else SHARED
    layer = " ".join(
        f"""{x}# = MatMul(x#, w{x}#)  {x}4# = Reshape({x}#, split)
        {x}h# = Transpose<perm = [0, 2, 1, 3]>({x}4#)"""
        for x in "qkv"
    )
    layer += ATTENTION[form] + " bent# = Tanh(a#)  x@ = Add(x#, bent#)"
    layers = " ".join(layer.replace("#", str(i)).replace("@", str(i + 1)) for i in range(LAYERS))
    names = [f"{kind}_{i}" for i in range(LAYERS) for kind in ("key", "value")]
    pasts = ", ".join(f"float[b, {shared}, past, {SIZE}] past_{name}" for name in names)
    weights = {
        f"w{x}{i}": normal(WIDTH, SIZE * (HEADS if x == "q" else shared), seed=3 * i + j) / 8
        for i in range(LAYERS)
        for j, x in enumerate("qkv")
    }
    angles = normal(600, SIZE // 2)
    return parse(
        f"""g (int64[b, n] ids, int64[b, total] mask, int64 row, {pasts})
            => (logits, {", ".join(f"present_{name}" for name in names)}) {{
        {PROLOGUES[form]}  x0 = Gather(table, ids)  {layers}
        picked = Gather<axis = 1>(x{LAYERS}, row)  logits = MatMul(picked, head) }}""",
        opset=23,
        table=np.concatenate([normal(WORDS, WIDTH), np.full((1, WIDTH), np.nan, np.float32)]),
        head=normal(WIDTH, WORDS),
        cos=np.cos(angles),
        sin=np.sin(angles),
        split=np.int64([0, 0, -1, SIZE]),
        joined=np.int64([0, 0, -1]),
        second=np.int64([1]),
        middle=np.int64([1, 2]),
        nothing=np.float32(0),
        lowest=np.finfo(np.float32).min,
        **weights,
    )


class Twins:
    """A session on the device, which must agree with one on the CPU."""

    def __init__(self, model, device, batch=1, **options):
        self.model = graphkiln.load(model, device=device, **options)
        self.ours, self.native = self.model.session(), graphkiln.load(model).session()
        self.batch = batch

    def feeds(self, count):
        total = self.native.length + count
        ids = np.random.default_rng(total).integers(0, WORDS, (self.batch, count))
        return {"ids": ids, "mask": np.ones((self.batch, total), np.int64), "row": np.int64(-1)}

    def read(self, *counts):
        for count in counts:
            feeds = self.feeds(count)
            logits = self.ours.run(feeds)["logits"]
            assert_close(logits, self.native.run(feeds)["logits"], 1e-4)
        return logits

    def compare_states(self):
        assert self.ours.length == self.native.length
        assert_close(list(self.ours.state.values()), list(self.native.state.values()), 1e-4)


@pytest.mark.parametrize("form", ATTENTION)
def test_a_steady_token_prepares_nothing_and_copies_little(form, stand_in, counters):
    twins = Twins(decoder(form), stand_in("nvidia+aten"))
    assert not any(place.reason for place in twins.model.placement)
    twins.read(70, 1, 1, 1, 1)
    for _ in range(5):
        counters.prepared = counters.allocations = counters.recordings = 0
        counters.uploaded_bytes = counters.downloaded_bytes = 0
        logits = twins.read(1)
        assert (counters.prepared, counters.allocations, counters.recordings) == (0, 0, 0)
        assert counters.downloaded_bytes == logits.nbytes
        # A few indices, and the padded mask if attention has one.
        assert counters.uploaded_bytes <= 64 + 4 * ROUNDED_TO * (form == "concat")


@pytest.mark.parametrize("form", ATTENTION)
def test_a_steady_token_launches_little_but_its_appends(form, device, counters):
    twins = Twins(decoder(form), device)
    twins.read(70)
    counters.calls = 0
    twins.read(1)
    unrecorded = counters.calls
    twins.read(1, 1, 1, 1)
    counters.calls = counters.replays = 0
    twins.read(1)
    assert counters.replays >= LAYERS
    assert counters.calls < unrecorded / 2


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("form", ATTENTION)
def test_caches_grow_past_their_roundings_and_their_memory(form, optimize, device):
    twins = Twins(decoder(form), device, batch=2, optimize=optimize)
    twins.read(1, 1, 60, 1, 1, 1, 61, 1, 1, 1, 1, 125, 1, 1, 1)
    twins.compare_states()
    state, feeds = twins.ours.state, twins.feeds(1)
    assert_close(twins.model.run(feeds | state)["logits"], twins.read(1), 1e-4)


@pytest.mark.parametrize("form", ATTENTION)
def test_forgotten_and_failed_positions_leave_no_trace(form, device):
    twins = Twins(decoder(form), device)
    twins.read(5, 1)
    poison = twins.feeds(3) | {"ids": np.full((1, 3), WORDS)}
    with pytest.raises(graphkiln.InputError, match="out of range"):
        twins.ours.run(poison | {"row": np.int64(3)})
    twins.compare_states()
    twins.read(1)
    assert np.isnan(twins.ours.run(twins.feeds(3) | {"ids": poison["ids"]})["logits"]).all()
    for session in (twins.ours, twins.native):
        session.truncate(4)
    assert np.isfinite(twins.read(1, 1)).all()
    twins.compare_states()


def test_sessions_of_one_model_take_turns(device, counters):
    gc.collect()
    held = counters.live_bytes
    first, second = Twins(decoder("concat"), device), Twins(decoder("concat"), device)
    second.ours = first.model.session()
    for counts in [(3, 9), *[(1, 1)] * 5]:
        first.read(counts[0])
        second.read(counts[1])
    del first, second
    gc.collect()
    assert counters.live_bytes == held


@pytest.mark.parametrize("window", ["", ", sliding_window_cache = 1, local_window_size = 4"])
def test_a_ragged_batch_writes_at_each_length(window, device):
    model = parse(
        f"""g (float[2, n, 16] q, float[2, n, 8] k, int32[2] last, int32 total,
            float[2, 1, past, 8] past_key, float[2, 1, past, 8] past_value)
            => (y, present_key, present_value) {{
        y, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1 {window}>(q, k, k, past_key, past_value, last, total)
        }}"""
    )
    ours, native = (graphkiln.load(model, device=where).session() for where in (device, "cpu"))
    for new, lengths in [(5, [5, 5]), *((1, [6 + i, 3 + i]) for i in range(4))]:
        feeds = {"q": normal(2, new, 16, seed=lengths[0]), "k": normal(2, new, 8, seed=lengths[1])}
        feeds |= {"last": np.int32(lengths) - 1, "total": np.int32(max(lengths))}
        assert_close(ours.run(feeds)["y"], native.run(feeds)["y"])


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_static_cache_is_written_in_place_and_restored(mode, device, counters):
    model = parse(
        f"""g (float[2, 3, 8, 4] past, float[2, 3, ?, 4] x, int64[2] at, int64 row)
            => (y, present) {{
        present = TensorScatter<mode = "{mode}">(past, x, at)
        y = Gather<axis = 2>(present, row) }}""",
        opset=24,
    )
    loaded = graphkiln.load(model, device=device)
    ours, native = loaded.session(), graphkiln.load(model).session()
    for i in range(6 if mode == "linear" else 12):
        feeds = {"x": normal(2, 3, 3, 4, seed=i), "at": np.int64([i, i // 2]), "row": i % 8}
        counters.uploaded_bytes = counters.downloaded_bytes = 0
        y = ours.run(feeds)["y"]
        assert i == 0 or counters.uploaded_bytes <= feeds["x"].nbytes + 8
        assert counters.downloaded_bytes == y.nbytes
        assert_close(y, native.run(feeds)["y"], 0)
    with pytest.raises(graphkiln.InputError, match="out of range"):
        ours.run(feeds | {"x": -feeds["x"], "row": 8})
    assert_close(ours.state["past"], native.state["past"], 0)
    agree(model, feeds | {"past": normal(2, 3, 8, 4)}, device)
    if mode == "linear":
        with pytest.raises(graphkiln.InputError, match="cannot write 3 steps at 6"):
            ours.run(feeds | {"at": np.int64([0, 6])})


def test_a_window_on_a_cache_moves_along(device):
    model = parse(
        """g (float[n, 4] x, float[seen, 4] past) => (y, present) {
        all = Concat<axis = 0>(past, x)  present = Slice(all, start, end, axes)
        y = ReduceSum(all, axes) }""",
        start=np.int64([-70]),
        end=np.int64([1 << 40]),
        axes=np.int64([0]),
    )
    ours, native = (graphkiln.load(model, device=where).session() for where in (device, "cpu"))
    for seed, count in enumerate([60, 1, 1, 20, 1, 1, 50, 1, 100, 1, 1]):
        feeds = {"x": normal(count, 4, seed=seed)}
        assert_close(ours.run(feeds)["y"], native.run(feeds)["y"])
    assert_close(ours.state["past"], native.state["past"], 0)


def crossing(counters, run):
    """The bytes that go up and down in a steady run."""
    for _ in range(4):
        run()
    counters.uploaded_bytes = counters.downloaded_bytes = counters.allocations = 0
    run()
    assert counters.allocations == 0
    return counters.uploaded_bytes, counters.downloaded_bytes


def test_recurrent_state_stays(device, counters):
    text = """g (float[100] x, float[100] h) => (y, next) {
        sum = Add(x, h)  next = Tanh(sum)  y = ReduceSum(next) }"""
    ours, native = (
        graphkiln.load(parse(text), device=where).session({"next": "h"})
        for where in (device, "cpu")
    )
    feeds = {"x": normal(100)}
    assert crossing(counters, lambda: (ours.run(feeds), native.run(feeds))) == (400, 4)
    assert_close(ours.state["h"], native.state["h"])


BODIES = {
    "loop": """y = Loop(trips, "", a) <body = b (int64 i, bool go, float[100] h) => (on, next) {
        on = Identity(go)  t = Tanh(h)  next = Add(t, a) }>""",
    "idle-loop": """y = Loop(trips, "", a) <body = b (int64 i, bool go, float[100] h) => (on, h) {
        on = Identity(go) }>""",
    "if": """go = Cast<to = 9>(trips)  z = If(go) <then_branch = t () => (p) { p = Sin(a) },
        else_branch = f () => (q) { q = Identity(a) }>  b = Cos(a)  y = Add(z, b)""",
    "shape": """n = Mul(trips, trips)  end = Reshape(n, one)  head = Slice(a, zero, end)
        sum = ReduceSum(head)  y = Add(a, sum)""",
}


@pytest.mark.parametrize("trips", [0, 3])
@pytest.mark.parametrize("body", BODIES)
def test_values_stay_between_segments(body, trips, device, counters):
    text = f"g (float[100] x, int64 trips) => (y) {{ a = Relu(x)  {BODIES[body]} }}"
    feeds = {"x": normal(100), "trips": np.int64(trips)}
    model = agree(parse(text, one=np.int64([1]), zero=np.int64([0])), feeds, device)
    up, down = crossing(counters, lambda: model.run(feeds))
    assert 400 <= up <= 416
    assert 400 <= down <= 416


def test_a_scan_keeps_its_state_and_stacks_on_the_host(device, counters):
    text = """g (float[100] h0, float[5, 1] xs) => (h, ys) {
        h, ys = Scan(h0, xs) <num_scan_inputs = 1, body = b (float[100] s, float[1] x) => (n, y) {
            t = Add(s, x)  n = Tanh(t)  y = ReduceSum(n) }> }"""
    feeds = {"h0": normal(100), "xs": normal(5, 1)}
    model = agree(parse(text), feeds, device)
    assert crossing(counters, lambda: model.run(feeds)) == (420, 420)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_node_that_falls_back_has_its_tuned_kernel(optimize, device, equip):
    equip(only=["Sin", "Add"])
    text = """g (float[1, 8, 6, 6] x) => (y) {
        a = Sin(x)  b = Conv(a, w)  c = Erf(b)  d = Add(c, c)  y = MatMul(d, v) }"""
    feeds = {"x": normal(1, 8, 6, 6)}
    proto = parse(text, w=normal(16, 8, 3, 3) / 8, v=normal(4, 32))
    model = agree(proto, feeds, device, fallback="cpu", optimize=optimize)
    steps = model._core.profile(model._executable.ordered(feeds))
    kernels = [kernel for _, kernel, *_ in steps]
    assert {"Sin", "Add"} <= set(kernels)
    assert not optimize or "portable" not in kernels
    assert not optimize or sum(bool(micro) for *_, micro, _ in steps) == 2
