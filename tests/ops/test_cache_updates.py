"""Caches agree with ONNX Runtime in plain runs, in sessions and in standard operators, and a step
in a session moves only its own positions."""

import numpy as np
import onnx
import pytest
from harness import assert_close, check, normal, parse, reference, single

import graphkiln
import graphkiln.compat.onnxruntime as ort

HEADS, SHARED, SIZE = 4, 2, 16
CACHES = ("past_key", "past_value")
TYPES = {"float": np.float32, "float16": np.float16, "int8": np.int8, "uint8": np.uint8}
both_ways = pytest.mark.parametrize("optimize", [False, True])


@pytest.fixture(autouse=True)
def guarded_buffers(monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CHECK_MEMORY", "1")


def group_query(options="", rest="", inputs="", dtype="float", stored=None, **weights):
    """As the builder declares it. `rest` are the inputs after the tables of angles."""
    cache = f"{stored or dtype}[?, {SHARED}, {{}}_length, kv_cache_dim] {{}}"
    pasts = ", ".join(cache.format("past", name) for name in CACHES)
    presents = ", ".join(cache.format("total", f"present_{name}") for name in ("key", "value"))
    angles = normal(400, SIZE // 2)
    return parse(
        f"""g ({dtype}[b, n, {HEADS * SIZE}] q, {dtype}[b, ?, {SHARED * SIZE}] k,
            {dtype}[b, ?, {SHARED * SIZE}] v, int32[b] last, int32 total, {pasts} {inputs})
            => ({dtype}[b, n, {HEADS * SIZE}] y, {presents}) {{
        y, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads={HEADS}, kv_num_heads={SHARED}, do_rotary=1 {options}>
            (q, k, v, past_key, past_value, last, total, cos, sin {rest}) }}""",
        opset=21,
        cos=np.cos(angles).astype(TYPES[dtype]),
        sin=np.sin(angles).astype(TYPES[dtype]),
        **weights,
    )


def step(new, lengths, dtype=np.float32):
    """The feeds for `new` tokens, after which the batch's entries have these lengths."""
    feeds = {
        name: normal(len(lengths), new, heads * SIZE, seed=3 * max(lengths) + i).astype(dtype)
        for i, (name, heads) in enumerate({"q": HEADS, "k": SHARED, "v": SHARED}.items())
    }
    return feeds | {"last": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}


def steps(counts, dtype=np.float32):
    return [step(n, [total], dtype) for n, total in zip(counts, np.cumsum(counts), strict=True)]


def zeros(length, batch=1, dtype=np.float32, size=SIZE):
    return {name: np.zeros((batch, SHARED, length, size), dtype) for name in CACHES}


def follows_reference(model, sequence, start, tolerance=1e-5, is_fed=False):
    """Every way of running gives ONNX Runtime's outputs. Returns their last states, and its."""
    loaded = graphkiln.load(model)
    others = graphkiln.load(model, optimize=False), graphkiln.load(loaded.to_onnx())
    sessions = [way.session() for way in (loaded, *others)]
    theirs = ours = start
    for i, feeds in enumerate(sequence):
        expected, *present = reference(model, feeds | theirs)
        theirs = dict(zip(start, present, strict=True))
        y, *present = loaded.run(feeds | ours).values()
        ours = dict(zip(start, present, strict=True))
        first = start if is_fed and i == 0 else {}
        results = [y, *(session.run(feeds | first)["y"] for session in sessions)]
        assert_close(results, [expected] * 4, tolerance)
    return [ours, *(session.state for session in sessions)], theirs


def moved(model, session, feeds):
    """The bytes that the largest step but attention touches."""
    profile = session._core.profile(model._executable.ordered(feeds))
    return max(size for _, kernel, _, _, size, *_ in profile if "attention" not in kernel)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float", 1e-5), ("float16", 4e-3)])
def test_a_cache_starts_empty_and_grows(dtype, tolerance):
    sequence = steps([5, *[1] * 20, 30, 1], TYPES[dtype])
    start = zeros(0, dtype=TYPES[dtype])
    states, expected = follows_reference(group_query(dtype=dtype), sequence, start, tolerance)
    for state in states:
        assert_close(list(state.values()), list(expected.values()), tolerance)


@pytest.mark.parametrize("length", [0, 12])
def test_a_ragged_batch_overwrites_its_padding(length):
    sequence = [step(5, [5, 5]), *(step(1, [6 + i, 3 + i]) for i in range(5))]
    follows_reference(group_query(), sequence, zeros(length, 2), is_fed=True)


SLIDING = ", sliding_window_cache=1, local_window_size=4"


@pytest.mark.parametrize(("length", "is_fed"), [(4, True), (7, True), (20, False)])
def test_a_window_slides(length, is_fed):
    counts = [2, 1, 1, 1, 3, *[1] * 14, 25, 1, 2, 1]
    model = group_query(SLIDING)
    states, expected = follows_reference(model, steps(counts), zeros(length), is_fed=is_fed)
    held = length - (length - sum(counts)) % (length - 3)
    for state in states:
        for name in CACHES:
            assert_close(state[name][:, :, :held], expected[name][:, :, :held])


def test_windows_slide_apart_in_a_ragged_batch():
    sequence = [step(3, [3, 3]), *(step(1, [4 + i, 2 + i]) for i in range(12))]
    follows_reference(group_query(SLIDING), sequence, zeros(6, 2), is_fed=True)


def test_a_window_reads_its_bias_by_position():
    model = group_query(SLIDING, ', "", bias', ", float[1, ?, n, ?] bias")
    sequence = [
        feeds | {"bias": normal(1, HEADS, feeds["q"].shape[1], int(feeds["total"]))}
        for feeds in steps([3, 1, 1, 1, 1, 4, 1, 1])
    ]
    follows_reference(model, sequence, zeros(5), is_fed=True)


@pytest.mark.parametrize("options", ["", SLIDING])
@both_ways
def test_chunks_may_be_padded(options, optimize):
    model = group_query(options, ', ""' * 7 + ", counts", ", int32[b] counts")
    session = graphkiln.load(model, optimize=optimize).session()
    cache, lengths = zeros(6 if options else 24, 2), np.int32([0, 0])
    for i, counts in enumerate(np.int32([[4, 2], [1, 4], [0, 3], [4, 4], [3, 0]])):
        lengths = lengths + counts
        feeds = step(4, list(lengths)) | {"counts": counts, "total": np.array(24, np.int32)}
        y = session.run(feeds | ({} if i else cache))["y"]
        expected, *present = reference(model, feeds | cache)
        cache = dict(zip(CACHES, present, strict=True))
        valid = np.arange(4) < counts[:, None]
        assert_close(y[valid], expected[valid])


@pytest.mark.parametrize("scales", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize(
    ("bits", "stored", "options"), [(8, "int8", ""), (8, "int8", SLIDING), (4, "uint8", "")]
)
def test_a_quantized_cache(bits, stored, scales, options):
    shape = (1, SHARED, 1, SIZE) if scales == "PER_CHANNEL" else (1,)
    model = group_query(
        f', k_quant_type="{scales}", v_quant_type="{scales}", kv_cache_bit_width={bits} {options}',
        ', "", "", "", of_keys, of_values',
        stored=stored,
        of_keys=(3 + abs(normal(*shape))) / 2**bits,
        of_values=(3 + abs(normal(*shape, seed=1))) / 2**bits,
    )
    start = zeros(4 if options else 0, dtype=stored, size=SIZE * bits // 8)
    states, expected = follows_reference(model, steps([3, 1, 1, 2, 1]), start, is_fed=bool(options))
    for state in states:
        assert_close(list(state.values()), list(expected.values()))


@pytest.mark.parametrize(("new", "total"), [(4, 4), (1, 6), (2, 6)])
def test_a_layer_may_bring_no_keys(new, total):
    nothing = normal(1, 0, SHARED * SIZE)
    past = {name: normal(1, SHARED, total, SIZE, seed=i) for i, name in enumerate(CACHES)}
    check(group_query(), step(new, [total]) | {"k": nothing, "v": nothing} | past)


def test_queries_and_keys_may_be_normalized():
    weights = {"q": normal(SIZE), "k": normal(SIZE, seed=1)}
    epsilons = {"q": 0.5, "k": 0.25}
    options, rest = ", qk_norm_epsilon=0.5, k_norm_epsilon=0.25", ', ""' * 5 + ", of_q, of_k"
    model = group_query(options, rest, of_q=weights["q"], of_k=weights["k"])
    feeds = step(3, [3]) | zeros(0)
    plain = dict(feeds)
    for name, weight in weights.items():
        x = feeds[name].reshape(1, 3, -1, SIZE)
        x = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilons[name]) * weight
        plain[name] = x.reshape(1, 3, -1)
    check(model, feeds, reference(group_query(), plain))


@pytest.mark.parametrize("options", ["", SLIDING])
@both_ways
def test_truncation(options, optimize):
    model = graphkiln.load(group_query(options), optimize=optimize)
    session, straight = model.session(), model.session()
    for runner in (session, straight):
        runner.run(step(3, [3]))
    session.run(step(9, [12]))
    assert session.length == 12
    session.truncate(3)
    assert session.length == 3
    for feeds in (step(2, [5]), step(30, [35])):
        assert_close(session.run(feeds)["y"], straight.run(feeds)["y"])
    assert session.length == 35
    if options:
        with pytest.raises(graphkiln.InputError, match="dropped its oldest"):
            session.truncate(20)


def static_cache(mode):
    return parse(
        f"""g (float[2, 3, 8, 4] past, float[2, 3, ?, 4] x, int64[2] at, int64 row)
            => (y, present) {{
        present = TensorScatter<mode="{mode}">(past, x, at)
        y = Gather<axis=2>(present, row) }}""",
        opset=24,
    )


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_static_cache_is_written_in_place(mode):
    model = graphkiln.load(static_cache(mode))
    session, cache = model.session(), normal(2, 3, 8, 4)
    for i in range(6 if mode == "linear" else 20):
        feeds = {"x": normal(2, 3, 3, 4, seed=i), "at": np.int64([i, i // 2]), "row": i % 8}
        before = cache.copy()
        expected = model.run(feeds | {"past": cache})
        assert_close(session.run(feeds | ({} if i else {"past": cache}))["y"], expected["y"])
        assert_close(cache, before, 0)
        for entry, at in enumerate(feeds["at"]):
            cache[entry][:, (at + np.arange(3)) % 8] = feeds["x"][entry]
        assert_close([expected["present"], session.state["past"]], [cache] * 2, 0)
    with pytest.raises(graphkiln.InputError, match="out of range"):
        session.run(feeds | {"x": -feeds["x"], "row": 8})
    assert_close(session.state["past"], cache, 0)
    profile = session._core.profile(model._executable.ordered(feeds))
    assert profile[0][1] == "append"


def test_a_past_that_is_read_again_is_not_overwritten():
    text = """g (float[1, 2, 1] past, float[1, 1, 1] x) => (y, present) {
        present = TensorScatter(past, x)  y = Sub(present, past) }"""
    session = graphkiln.load(parse(text, opset=24)).session()
    assert [session.run({"x": [[[n]]]})["y"][0, 0, 0] for n in (1, 3)] == [1, 2]


@pytest.mark.parametrize("options", ["", SLIDING])
def test_a_failed_run_is_undone(options):
    model = group_query(options, inputs=", int64 row")
    model.graph.node.append(onnx.helper.make_node("Gather", ["y", "row"], ["z"]))
    model.graph.output.append(onnx.ValueInfoProto(name="z"))
    session = graphkiln.load(model).session()
    session.run(step(5, [5, 5]) | {"row": 0})
    for total in range(6, 45):
        before, feeds = session.state, step(1, [total, total - 2])
        with pytest.raises(graphkiln.InputError):
            session.run(feeds | {"row": 9})
        assert_close(list(session.state.values()), list(before.values()), 0)
        assert session.length == total - 1
        session.run(feeds | {"row": 0})


@pytest.mark.parametrize("options", ["", ", sliding_window_cache=1, local_window_size=200"])
@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_a_step_writes_only_its_own_positions(dtype, options):
    model = graphkiln.load(group_query(options, dtype=dtype))
    session = model.session()
    prompt, *tokens = steps([260, 1, 1, 1], TYPES[dtype])
    session.run(prompt)
    for feeds in tokens:
        profile = session._core.profile(model._executable.ordered(feeds))
        sizes = [size for _, kernel, _, _, size, *_ in profile if kernel == "append"]
        assert len(sizes) == 2
        assert max(sizes) < 3 * feeds["k"].nbytes


def test_layers_share_their_positions_and_angles():
    layers = "".join(
        f"""qkv{i} = MatMul(x{i}, w)
        x{i + 1}, keys{i}, values{i} = com.microsoft.GroupQueryAttention
            <num_heads=2, kv_num_heads={SHARED}, do_rotary=1>
            (qkv{i}, "", "", past_key, past_value, last, total, cos, sin)
        """
        for i in range(3)
    )
    pasts = ", ".join(f"float[?, {SHARED}, ?, ?] {name}" for name in CACHES)
    model = parse(
        f"g (float[?, ?, 32] x0, int32[?] last, int32 total, {pasts}) => (x3) {{ {layers} }}",
        w=normal(32, 96) / 6,
        cos=np.cos(normal(9, 8)),
        sin=np.sin(normal(9, 8)),
    )
    feeds = {"x0": normal(1, 3, 32), "last": np.int32([2]), "total": np.array(3, np.int32)}
    assert check(model, feeds | zeros(0)).count("Gather") == 2


def test_a_saved_model_keeps_its_caches(tmp_path):
    model = graphkiln.load(group_query(SLIDING))
    model.save(tmp_path / "m.kiln")
    sessions = model.session(), graphkiln.load(tmp_path / "m.kiln").session()
    for feeds in steps([3, 1, 30, 1]):
        assert_close(*(session.run(feeds)["y"] for session in sessions), 0)
    assert sessions[1].length == 35


WINDOW = "start, end, axis"


@pytest.mark.parametrize(
    ("dtype", "nodes"),
    [
        ("float16", "new = Add(x, x)  present = Concat<axis=1>(past, new)"),
        ("float", f"all = Concat<axis=1>(past, x)  present = Slice(all, {WINDOW})"),
        ("float", f"kept = Slice(past, {WINDOW})  present = Concat<axis=1>(kept, x)"),
        (
            "float16",
            f"new = Add(x, x)  all = Concat<axis=1>(past, new)  present = Slice(all, {WINDOW})",
        ),
        (
            "float16",
            """a = Cast<to=1>(past)  b = Cast<to=1>(x)  all = Concat<axis=1>(a, b)
            present = Cast<to=10>(all)""",
        ),
        (
            "float",
            """a = Cast<to=10>(past)  b = Cast<to=10>(x)  all = Concat<axis=1>(a, b)
            present = Cast<to=1>(all)""",
        ),
    ],
)
def test_a_concat_grows_in_place(dtype, nodes):
    text = (
        f"g ({dtype}[2, ?, 4] x, {dtype}[2, ?, 4] past) => ({dtype}[2, ?, 4] present) {{{nodes}}}"
    )
    source = parse(text, start=[-100], end=[2**62], axis=[1])
    model = graphkiln.load(source)
    session, oracle = model.session(), graphkiln.load(source, optimize=False).session()
    copies = 0
    for i, count in enumerate([90, *[1] * 150]):
        feeds = {"x": normal(2, count, 4, seed=i).astype(TYPES[dtype])}
        oracle.run(feeds)
        if i == 0:
            session.run(feeds)
        else:
            copies += moved(model, session, feeds) > 200
        assert_close(session.state["past"], oracle.state["past"], 0)
    assert copies <= 3


def test_a_repeated_cache_is_not_copied_to_be_measured():
    text = """g (float[2, ?, 4] x, float[2, ?, 4] past, int64[4] repeats) => (size, present) {
        present = Concat<axis=1>(past, x)
        apart = Unsqueeze(present, one)  repeated = Expand(apart, repeats)
        joined = Reshape(repeated, shape)  size = Shape(joined) }"""
    model = graphkiln.load(parse(text, one=[1], shape=[6, -1, 4]))
    session, repeats = model.session(), np.int64([1, 3, 1, 1])
    assert session.run({"x": normal(2, 50, 4), "repeats": repeats})["size"].tolist() == [6, 50, 4]
    assert moved(model, session, {"x": normal(2, 1, 4), "repeats": repeats}) == 64


@pytest.mark.parametrize("options", ["", SLIDING])
def test_one_buffer_serves_as_past_and_present(options):
    model = group_query(options)
    session = ort.InferenceSession(model.SerializeToString())
    binding, buffers, cache = session.io_binding(), zeros(12), zeros(12)
    binding.bind_output("y")
    for name, buffer in buffers.items():
        value = ort.OrtValue.ortvalue_from_numpy(buffer)
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(name.replace("past", "present"), value)
    for feeds in steps([5, 1, 1, 3, 1, 1]):
        for name, value in feeds.items():
            binding.bind_cpu_input(name, value)
        session.run_with_iobinding(binding)
        expected, *present = reference(model, feeds | cache)
        cache = dict(zip(CACHES, present, strict=True))
        assert_close(binding.get_outputs()[0].numpy(), expected)
    assert_close(list(buffers.values()), list(cache.values()))


def test_a_shared_buffer_is_not_copied():
    cache = np.zeros((1, 2**20, 4), np.float32)
    text = """g (float[1, ?, 4] past, float[1, 1, 4] x, int64[1] at) => (present) {
        present = TensorScatter(past, x, at) }"""
    model = graphkiln.load(parse(text, opset=24), memory_limit=cache.nbytes // 2)
    model.run({"past": cache, "x": [[[1, 2, 3, 4]]], "at": [7]}, out={"present": cache})
    assert cache[0, 7].tolist() == [1, 2, 3, 4]
    # The new positions lie in the cache themselves.
    small = cache[:, 4:9]
    model.run({"past": small, "x": small[:, 3:4], "at": [0]}, out={"present": small})
    assert cache.sum() == 20


@pytest.mark.parametrize("new", [1, 2])
def test_multi_head_attention_shares_its_buffer(new):
    qkv = [normal(2, new, 32, seed=seed) for seed in range(3)]
    past = [normal(2, 2, 7, SIZE, seed=seed) for seed in range(2)]
    inputs = *qkv, None, None, None, *past, np.int32([3])
    options = {"outputs": 3, "num_heads": 2, "unidirectional": 1}
    check(*single("com.microsoft.MultiHeadAttention", *inputs, **options))


def test_packed_attention_shares_its_buffer():
    inputs = normal(2, 2, 10), normal(10, 96) / 3, normal(96), None
    past = normal(2, 2, 2, 7, SIZE)
    options = {"outputs": 2, "num_heads": 2, "unidirectional": 1}
    op = "com.microsoft.Attention"
    y, filled = reference(*single(op, *inputs, past[..., :3, :].copy(), **options))
    shared = single(op, *inputs, past, None, np.int32(3), past_present_share_buffer=1, **options)
    check(*shared, [y, np.concatenate([filled, past[..., 5:, :]], 3)])
