"""NaN, infinity and numbers near the end of their type's range."""

import hidden_operators
import numpy as np
import pytest
from harness import normal, parse, single
from on_device import agree, load
from test_device_layers import calls, expect

import graphkiln

FUSED = "ScaledDotProductAttention"
NOT_FINITE = [np.nan, np.inf, -np.inf]


@pytest.fixture
def with_aten(device, request):
    """The test plugin acts out ATen's faults."""
    return request.getfixturevalue("stand_in")("nvidia+aten") if device == "hidden" else device


def guarded_attention(shared):
    """As PyTorch exports it, with four query heads."""
    repeats = " ".join(
        f"{x}1 = Unsqueeze({x}, third)  {x}2 = Expand({x}1, groups)  {x}3 = Reshape({x}2, heads)"
        for x in "kv"
    )
    cache = f"float[2, {shared}, 5, 8]"
    return parse(
        f"""g (float[2, 4, 3, 8] q, {cache} k, {cache} v, float[3, 5] mask) => (y) {{
        {repeats}  t = Transpose<perm = [0, 1, 3, 2]>(k3)  s = MatMul(q, t)  b = Add(s, mask)
        p = Softmax(b)  bad = IsNaN(p)  w = Where(bad, zero, p)  y = MatMul(w, v3) }}""",
        third=np.int64([2]),
        groups=np.int64([2, shared, 4 // shared, 5, 8]),
        heads=np.int64([2, 4, 5, 8]),
        zero=np.float32(0),
    )


@pytest.mark.parametrize("shared", [1, 2, 4])
@pytest.mark.parametrize("spoilt", ["q", "k", "v", "mask", "k v", "q v"])
def test_the_guard_on_weights_acts_as_written(spoilt, shared, device):
    for number in NOT_FINITE:
        feeds = {"q": normal(2, 4, 3, 8), "mask": normal(3, 5)}
        feeds |= {"k": normal(2, shared, 5, 8, seed=1), "v": normal(2, shared, 5, 8, seed=2)}
        feeds["mask"][0], feeds["mask"][1, 3:] = -np.inf, -np.inf
        for name in spoilt.split():
            feeds[name].flat[-2] = number
        model = agree(guarded_attention(shared), feeds, device)
        assert np.isfinite(model.run(feeds)["y"]).all() == ("v" not in spoilt)
    expect(device, calls(model, feeds), FUSED)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("keys", [1, 15, 16])
def test_a_short_row_keeps_its_nan(keys, causal, with_aten):
    q = normal(1, 2, 3, 8)
    q[0, 1, 2, 0] = np.nan
    model, feeds = single("Attention", q, *[normal(1, 2, keys, 8)] * 2, opset=23, is_causal=causal)
    assert np.isnan(agree(model, feeds, with_aten).run(feeds)["y0"][0, 1, 2]).all()


@pytest.mark.parametrize("hidden_by", ["mask", "length"])
def test_a_query_that_sees_no_key_gives_zeros(hidden_by, device):
    q, k, v = (normal(1, 2, 3, 8, seed=seed) for seed in range(3))
    q[:, :, 0] = v[:, :, 0, 0] = np.nan
    rest = [np.tri(3, k=-1, dtype=bool)] if hidden_by == "mask" else [*[None] * 3, np.int64([2])]
    model, feeds = single("Attention", q, k, v, *rest, opset=24, is_causal=1)
    assert not agree(model, feeds, device).run(feeds)["y0"][:, :, 0].any()


def spoilt_beyond(lengths, number, seed):
    cache = normal(len(lengths), 2, 8, 8, seed=seed)
    for entry, length in zip(cache, lengths, strict=True):
        entry[:, length:] = number
    return cache


def assert_padding_is_ignored(make, device):
    """`make` gives a model and its feeds, with a number in the padding."""
    model, feeds = make(0)
    expected = graphkiln.load(model).run(feeds)["y0"]
    for loaded in (load(model, device), graphkiln.load(model, optimize=False)):
        for number in NOT_FINITE:
            np.testing.assert_allclose(loaded.run(make(number)[1])["y0"], expected, atol=1e-5)


@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1}, {"softcap": 2.0}])
def test_nothing_beyond_nonpad_kv_seqlen_is_read(attributes, device):
    lengths = np.int64([5, 0, 8])

    def make(number):
        inputs = normal(3, 4, 2, 8), *(spoilt_beyond(lengths, number, seed) for seed in (1, 2))
        return single("Attention", *inputs, None, None, None, lengths, opset=24, **attributes)

    assert_padding_is_ignored(make, device)


@pytest.mark.parametrize("held", [[4], [2, 5]])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"softcap": 2.0},
        {"smooth_softmax": 1},
        {"sliding_window_cache": 1, "local_window_size": 4},
    ],
)
def test_nothing_beyond_seqlens_k_is_read(attributes, held, device):
    def make(number):
        new = [normal(len(held), 1, width, seed=i) for i, width in enumerate((32, 16, 16))]
        caches = [spoilt_beyond(held, number, seed) for seed in (3, 4)]
        inputs = *new, *caches, np.int32(held), np.int32(7)
        heads = {"num_heads": 4, "kv_num_heads": 2}
        return single("com.microsoft.GroupQueryAttention", *inputs, **heads, **attributes)

    assert_padding_is_ignored(make, device)


def test_a_session_clears_its_padding_only_while_it_has_some(device):
    model = parse(
        """g (float[2, n, 16] q, float[2, n, 8] k, int32[2] last, int32 total,
            float[2, 1, past, 8] past_key, float[2, 1, past, 8] past_value)
            => (y, present_key, present_value) {
        y, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1>(q, k, k, past_key, past_value, last, total) }"""
    )
    ours, native = load(model, device).session(), graphkiln.load(model).session()
    # The second entry reads NaN, and then goes back to before that.
    for step, lengths in enumerate([*([n, n] for n in range(1, 8)), [8, 5], [9, 6], [10, 7]]):
        feeds = {"q": normal(2, 1, 16, seed=step), "k": normal(2, 1, 8, seed=step)}
        feeds |= {"last": np.int32(lengths) - 1, "total": np.int32(lengths[0])}
        if step in (5, 6):
            feeds["k"][1] = np.nan
        hidden_operators.launched.clear()
        y = ours.run(feeds)["y"]
        clears = "Where" in dict(hidden_operators.launched)
        assert device != "hidden" or clears == (lengths[1] < lengths[0])
        assert np.isnan(y).any() == (step in (5, 6))
        np.testing.assert_allclose(y, native.run(feeds)["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "parameters", "attributes"),
    [
        ("ReduceMean", [], {}),
        ("GlobalAveragePool", [], {}),
        ("AveragePool", [], {"kernel_shape": [2, 2]}),
        ("LayerNormalization", [(4,)], {}),
        ("RMSNormalization", [(4,)], {}),
        ("InstanceNormalization", [(2,), (2,)], {}),
        ("MeanVarianceNormalization", [], {}),
    ],
)
def test_a_float16_node_sums_in_float32(op_type, parameters, attributes, with_aten):
    x = np.linspace(2e4, 6e4, 32).reshape(1, 2, 4, 4)
    inputs = (a.astype(np.float16) for a in (x, *(normal(*shape) for shape in parameters)))
    model, feeds = single(op_type, *inputs, opset=23, **attributes)
    assert np.isfinite(agree(model, feeds, with_aten, 2e-3).run(feeds)["y0"]).all()
