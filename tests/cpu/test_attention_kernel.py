"""The attention node's tuned kernel, against its decomposition and a float64 formula."""

import ml_dtypes
import numpy as np
import pytest
from harness import assert_close, check, normal, parse, single
from steps import steps_of

import graphkiln

F = np.float32
LOWEST = np.finfo(F).min


def node(q, k, v, bias=None, past=None, lengths=None, sink=None, **attributes):
    operands = q, k, v, bias, past, lengths, sink
    model, feeds = single("ai.graphkiln.Attention", *operands, grouped=1, **attributes)
    model.opset_import.add(domain="ai.graphkiln", version=1)
    return model, feeds


def formula(q, k, v, bias=None, past=None, lengths=None, sink=None, **options):
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * options.get("scale", q.shape[3] ** -0.5)
    if cap := options.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    if bias is not None:
        scores = (scores + bias).astype(F).astype(np.float64)
    keys, positions = np.arange(k.shape[2]), np.arange(q.shape[2])[:, None]
    if past is not None:
        positions = positions + past.reshape(-1, 1, 1, 1)
    if lengths is not None:
        scores = np.where(keys < lengths.reshape(-1, 1, 1, 1), scores, -np.inf)
    if (left := options.get("left_window", -1)) >= 0:
        scores = np.where(keys >= positions - left, scores, -np.inf)
    if (right := options.get("right_window", -1)) >= 0:
        scores = np.where(keys <= positions + right, scores, -np.inf)
    top = np.maximum(scores.max(-1, keepdims=True), LOWEST)
    powers = np.exp(scores - top)
    with np.errstate(over="ignore"):
        total = powers.sum(-1, keepdims=True) + (
            0 if sink is None else np.exp(sink.reshape(-1, 1, 1) - top)
        )
    return (powers @ v / np.where(total == 0, 1, total)).astype(F)


def random_case(seed):
    random = np.random.default_rng(seed)
    pick = lambda *choices: choices[random.integers(len(choices))]  # noqa: E731
    batch, shared, group = pick(1, 2), pick(1, 2, 3), pick(1, 1, 3, 8)
    queries, keys = pick(1, 1, 2, 4, 7, 17, 70, 200), pick(1, 5, 96, 97, 230, 400)
    width, value_width = pick(1, 8, 20, 64, 100), pick(1, 9, 14, 64, 136)
    stored = pick(F, F, np.float16, ml_dtypes.bfloat16)
    operands = {
        "q": normal(batch, shared * group, queries, width, seed=seed),
        "k": normal(batch, shared, keys, width, seed=1).astype(stored),
        "v": normal(batch, shared, keys, value_width, seed=2).astype(stored),
    }
    if pick(True, False):
        shape = pick(1, batch), pick(1, shared * group), pick(1, queries), keys
        ends = random.integers(0, keys + 1, (2, *shape[:3], 1))
        seen = (np.arange(keys) >= ends[0] * pick(0, 1)) & (np.arange(keys) < ends[1])
        operands["bias"] = np.where(seen, normal(*shape), pick(-np.inf, LOWEST)).astype(F)
    optional = {
        "past": random.integers(-2, keys, pick(1, batch)),
        "lengths": random.integers(0, keys + 2, pick(1, batch)),
        "sink": normal(pick(1, shared * group)),
        "left_window": pick(0, 3, 100),
        "right_window": pick(0, 0, 5),
        "softcap": 2.0,
        "scale": 0.2,
    }
    return operands | {name: x for name, x in optional.items() if random.random() < 0.4}


@pytest.mark.parametrize("seed", range(150))
def test_any_mix_of_options(seed):
    case = random_case(seed)
    model, feeds = node(**case, zero_hidden_rows=1)
    assert check(model, feeds, [formula(**case)]) == ["ai.graphkiln.Attention"]


@pytest.mark.parametrize(("queries", "keys"), [(1, 5000), (3, 700), (300, 300)])
def test_the_bits_depend_on_neither_threads_nor_batch(queries, keys):
    q, k = normal(2, 6, queries, 32), normal(2, 2, keys, 32)
    model, feeds = node(q, k, k, past=np.array([keys - queries]), right_window=0)
    expected = graphkiln.load(model, threads=1).run(feeds)["y0"]
    for threads in 2, 3:
        assert (
            graphkiln.load(model, threads=threads).run(feeds)["y0"].tobytes() == expected.tobytes()
        )
    first = graphkiln.load(model).run({name: x[:1] for name, x in feeds.items()})["y0"]
    assert first.tobytes() == expected[:1].tobytes()


@pytest.mark.parametrize("queries", [1, 40])
def test_keys_beyond_the_length_or_window_are_never_read(queries):
    q, k = normal(1, 2, queries, 16), normal(1, 1, 500, 16)
    options = {"past": np.array([300]), "lengths": np.array([300 + queries]), "left_window": 150}
    dirty = k.copy()
    dirty[:, :, :150] = dirty[:, :, 300 + queries :] = np.nan
    model, feeds = node(q, dirty, dirty, **options)
    assert_close(graphkiln.load(model).run(feeds)["y0"], formula(q, k, k, **options))


@pytest.mark.parametrize("queries", [1, 40])
def test_a_score_may_outweigh_a_finite_mask(queries):
    q, k, v = np.ones((1, 1, queries, 8), F), normal(1, 1, 300, 8), normal(1, 1, 300, 8, seed=1)
    k[:, :, 290] = 5000
    bias = np.where(np.arange(300) < 100, 0, -10000).astype(F)
    check(*node(q, k, v, bias), [np.broadcast_to(v[:, :, 290:291], q.shape)])


@pytest.mark.parametrize("operand", [1, 2])
def test_a_mask_tensor_does_not_hide_nan_from_a_prompt(operand):
    operands = [normal(1, 1, 300, 8, seed=i) for i in range(3)]
    operands[operand][:, :, 290] = np.nan
    bias = np.where(np.arange(300) < 100, 0, -np.inf).astype(F)
    check(*node(*operands, bias), [np.full((1, 1, 300, 8), np.nan, F)])


@pytest.mark.parametrize("queries", [1, 20])
def test_the_guard_against_nan_weights_keeps_nan_values(queries):
    q, k, v = normal(1, 1, queries, 4), normal(1, 1, 200, 4), normal(1, 1, 200, 2)
    k[0, 0, 150, 0] = v[0, 0, 7, 1] = np.nan
    expected = np.broadcast_to(F([0, np.nan]), (1, 1, queries, 2))
    check(*node(q, k, v, zero_for_nan=1), [expected])


def test_causal_attention_plans_no_more_memory_than_the_plain_kind():
    def arena(causal):
        text = f"""g (float[1, n, 256] q, float[1, n, 256] k, float[1, n, 256] v) => (y) {{
            y = Attention<is_causal = {causal}, q_num_heads = 4, kv_num_heads = 4>(q, k, v)
        }}"""
        plan = graphkiln.load(parse(text, 23)).memory_plan(dict.fromkeys("qkv", (1, 32768, 256)))
        return plan.arena

    assert arena(causal=1) == arena(causal=0) < 2**21


@pytest.mark.parametrize("stage", range(4))
def test_scores_that_nothing_reads_are_not_computed(stage):
    text = f"""g (float[1, 2, n, 8] x) => (y) {{
        y, k, v, scores = Attention<is_causal = 1, qk_matmul_output_mode = {stage}>(x, x, x)
    }}"""
    model, x = parse(text, 23), normal(1, 2, 9, 8)
    assert check(model, {"x": x}, [formula(x, x, x, right_window=0)]) == ["ai.graphkiln.Attention"]


def test_a_large_batch_of_short_sequences_plans_no_room_for_a_long_cache():
    model = parse("g (float[b, 8, 4, 64] x) => (y) { y = Attention(x, x, x) }", 23)
    x = normal(64, 8, 4, 64)
    assert graphkiln.load(model).memory_plan({"x": x.shape}).arena < 3 * x.nbytes
    check(model, {"x": x})


@pytest.mark.parametrize("has_past", [False, True])
def test_group_query_attention_plans_no_memory_for_its_scores(has_past):
    cache = "k0, v0" if has_past else ","
    model = parse(
        f"""g (float[1, n, 256] q, float[1, n, 256] k, float[1, n, 256] v,
               float[1, 4, p, 64] k0, float[1, 4, p, 64] v0) => (y, k1, v1) {{
            y, k1, v1 = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 4>
                (q, k, v, {cache}, last, total)
        }}""",
        last=np.int32([32767]),
        total=np.int32(32768),
    )
    shapes = dict.fromkeys("qkv", (1, 32768, 256)) | dict.fromkeys(("k0", "v0"), (1, 4, 0, 64))
    assert graphkiln.load(model).memory_plan(shapes).arena <= 32768 * 256 * 4  # one input


@pytest.mark.parametrize(("upper", "is_fused"), [(0, True), (1, False)])
def test_pytorchs_triangle_becomes_causality(upper, is_fused):
    model = parse(
        f"""g (float[1, 2, m, 8] q, float[1, 2, n, 8] x) => (y) {{
            rows = Shape<start = 2, end = 3>(q)  columns = Shape<start = 2, end = 3>(x)
            sizes = Concat<axis = 0>(rows, columns)  ones = Expand(one, sizes)
            triangle = Trilu<upper = {upper}>(ones)  hidden = Equal(triangle, zero)
            mask = Where(hidden, never, zero)  k = Transpose<perm = [0, 1, 3, 2]>(x)
            p = MatMul(q, k)  s = Add(p, mask)  w = Softmax(s)  y = MatMul(w, x)
        }}""",
        one=F(1),
        zero=F(0),
        never=F(-np.inf),
    )
    remaining = check(model, {"q": normal(1, 2, 9, 8), "x": normal(1, 2, 12, 8)})
    assert ("Trilu" not in remaining) == is_fused


@pytest.mark.parametrize("repeat", ["Expand", "Tile"])
def test_interleaved_repeats_are_not_copied(repeat):
    model = parse(
        f"""g (float[b, 6, m, 8] q, float[b, 2, n, 8] x) => (y) {{
            u = Unsqueeze(x, axis)  e = {repeat}(u, times)
            batch = Shape<end = 1>(x)  rest = Shape<start = 2>(x)
            joined = Concat<axis = 0>(batch, any, rest)  v = Reshape(e, joined)
            k = Transpose<perm = [0, 1, 3, 2]>(v)
            p = MatMul(q, k)  w = Softmax(p)  y = MatMul(w, v)
        }}""",
        axis=[2],
        times=[1, 1, 3, 1, 1],
        any=[-1],
    )
    feeds = {"q": normal(2, 6, 1, 8), "x": normal(2, 2, 50, 8)}
    check(model, feeds)
    assert [step.split("@")[0] for step in steps_of(model, feeds)] == ["attention"]


MASKINGS = [
    "s = Where(seen, p, fill)",
    "hidden = Not(seen)  s = Where(hidden, fill, p)",
    "f = Where(seen, p, fill)  s = Add(f, bias)",
    "f = Add(bias, p)  s = Where(seen, f, fill)",
    "f = Add(bias, p)  s = Add(f, bias)",
]


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -10000, -1, 0])
@pytest.mark.parametrize("queries", [2, 120])
def test_masked_fill(masking, fill, queries):
    model = parse(
        f"""g (float[2, m, 8] q, float[2, 8, 120] k, float[2, 120, 3] v, bool[m, 120] seen,
               float[120] bias) => (y) {{
            p = MatMul(q, k)  {masking}  w = Softmax(s)  y = MatMul(w, v)
        }}""",
        fill=F(fill),
    )
    feeds = {"q": normal(2, queries, 8), "k": normal(2, 8, 120), "v": normal(2, 120, 3)}
    feeds |= {"seen": np.tri(queries, 120, -1, bool), "bias": normal(120)}
    feeds["k"][1, :, -1] = np.nan  # No query sees it.
    declines = "Where" in masking and (fill == 0 or ("Add" in masking and fill > LOWEST))
    assert ("Softmax" in check(model, feeds)) == declines


def test_a_spelt_softcap_is_fused():
    model = parse(
        """g (float[2, 9, 8] q, float[2, 8, 5] k, float[2, 5, 3] v) => (y) {
            p = MatMul(q, k)  d = Div(p, under)  t = Tanh(d)  s = Mul(t, cap)
            w = Softmax(s)  y = MatMul(w, v)
        }""",
        under=F(3),
        cap=F(2),
    )
    feeds = {"q": normal(2, 9, 8), "k": normal(2, 8, 5), "v": normal(2, 5, 3)}
    assert check(model, feeds) == ["Transpose", "ai.graphkiln.Attention"]


@pytest.mark.parametrize(
    ("early", "late"), [("Cast<to = 1>", "Identity"), ("Identity", "Cast<to = 1>")]
)
def test_repeated_float16_keys_are_read_where_they_lie(early, late):
    model = parse(
        f"""g (float[1, 6, 1, 8] q, float16[1, 2, 50, 8] x) => (y) {{
            c = {early}(x)  u = Unsqueeze(c, axis)  e = Expand(u, repeated)
            r = Reshape(e, joined)  t = Transpose<perm = [0, 1, 3, 2]>(r)  k = {late}(t)
            v = {late}(r)  p = MatMul(q, k)  w = Softmax(p)  y = MatMul(w, v)
        }}""",
        axis=[2],
        repeated=[1, 2, 3, 50, 8],
        joined=[1, 6, 50, 8],
    )
    feeds = {"q": normal(1, 6, 1, 8), "x": normal(1, 2, 50, 8).astype(np.float16)}
    check(model, feeds)
    assert [step.split("@")[0] for step in steps_of(model, feeds)] == ["attention"]


def test_the_kernel_can_be_switched_off():
    model, feeds = node(normal(1, 4, 5, 8), normal(1, 2, 5, 8), normal(1, 2, 5, 8), right_window=0)
    spelt = graphkiln.load(model, disable=["attention"])
    assert "ai.graphkiln.Attention" not in spelt._core.operator_types()
    assert_close(spelt.run(feeds)["y0"], graphkiln.load(model).run(feeds)["y0"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"k": normal(2, 3, 5, 8), "v": normal(2, 3, 5, 8)}, "cannot share 3 key heads"),
        ({"v": normal(2, 2, 6, 8)}, "numbers of keys and values"),
        ({"k": normal(2, 2, 5, 7)}, "widths"),
        ({"bias": normal(1, 1, 1, 4)}, "mask is for 4 keys"),
        ({"lengths": np.arange(3)}, "sequence lengths"),
        ({"past": np.zeros(1, np.int32)}, "cannot have type int32"),
        ({"sink": normal(3)}, "sink"),
    ],
)
@pytest.mark.parametrize("optimize", [False, True])
def test_operands_that_do_not_fit_are_refused(changes, cause, optimize):
    operands = {"q": normal(2, 4, 3, 8), "k": normal(2, 2, 5, 8), "v": normal(2, 2, 5, 8)}
    model, feeds = node(**operands | changes)
    with pytest.raises(graphkiln.Error, match=cause if optimize else "Attention"):
        graphkiln.load(model, optimize=optimize).run(feeds)
