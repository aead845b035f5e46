"""The standard's attention operators and ONNX Runtime's, on fixed and on symbolic shapes."""

import numpy as np
import onnx
import pytest
from harness import check, codes, fix_shapes, normal, single

import graphkiln

BATCH, HEADS, SHARED, SIZE = 2, 4, 2, 16
HIDDEN = HEADS * SIZE


def agrees(op, *inputs, **options):
    model, feeds = single(op, *inputs, **options)
    for output in model.graph.output:  # ONNX Runtime cannot infer the type of scores
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    check(model, feeds)
    check(fix_shapes(model, feeds), feeds)


def merged(length, heads=HEADS, seed=0, batch=BATCH):
    return normal(batch, length, heads * SIZE, seed=seed)


def headed(length, heads=HEADS, seed=0, batch=BATCH):
    return normal(batch, heads, length, SIZE, seed=seed)


def tables(pairs=SIZE // 2):
    angles = normal(20, pairs)
    return np.cos(angles), np.sin(angles)


@pytest.mark.parametrize("shared", [1, SHARED, HEADS])
@pytest.mark.parametrize("mask", [None, (3, 7), (BATCH, 1, 3, 7), (1, HEADS, 3, 7)])
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_a_cache(shared, mask, causal):
    new = headed(3), headed(3, shared, 1), headed(3, shared, 2)
    past = headed(4, shared, 1), headed(4, shared, 2)
    agrees("Attention", *new, mask and normal(*mask), *past, outputs=3, opset=23, is_causal=causal)


@pytest.mark.parametrize("mask", [None, normal(BATCH, HEADS, 3, 3)])
def test_grouped_attention_is_fused(mask):
    inputs = merged(3), merged(3, SHARED, 1), merged(3, SHARED, 2), mask
    options = {"q_num_heads": HEADS, "kv_num_heads": SHARED, "scale": 0.3, "is_causal": 1}
    assert "ai.graphkiln.Attention" in check(*single("Attention", *inputs, opset=23, **options))


def test_a_query_that_sees_nothing_gives_zeros():
    q, v = headed(2), headed(2, seed=1)
    mask = np.array([[False, False], [False, True]])
    check(*single("Attention", q, q, v, mask, opset=23), [v * np.float32([[0], [1]])])


def test_attention_without_queries():
    options = {"q_num_heads": HEADS, "kv_num_heads": SHARED, "is_causal": 1}
    model = single("Attention", merged(0), *[merged(3, SHARED)] * 2, opset=23, **options)
    check(*model, [merged(0)])


def test_float16_scores_do_not_overflow():
    x = np.full((1, 1, 2, SIZE), 300, np.float16)
    check(*single("Attention", x, x, x, opset=23), [x])


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize("x", [merged(3), headed(3)])
def test_rotary_embeddings(interleaved, size, x):
    options = {"interleaved": interleaved, "rotary_embedding_dim": size, "num_heads": HEADS}
    angles, positions = tables((size or SIZE) // 2), np.int64([[4, 0, 19], [1, 2, 3]])
    agrees("RotaryEmbedding", x, *angles, positions, opset=23, **options)
    agrees("com.microsoft.RotaryEmbedding", x, positions, *angles, **options)


def test_rotary_embedding_from_an_offset_without_a_head_count():
    agrees("com.microsoft.RotaryEmbedding", merged(3), np.int64([5]), *tables())


def paddings(keys):
    lengths = np.int32([keys, keys - 2])
    ones = (np.arange(keys) < lengths[:, None]).astype(np.int32)
    return [None, lengths, ones, np.repeat(ones[:, None], 3, 1)]


PROJECTION = normal(10, 3 * HIDDEN) / 3, normal(3 * HIDDEN)


@pytest.mark.parametrize("padding", [*paddings(3), np.int32([3, 2, 1, 0])])
@pytest.mark.parametrize("options", [{}, {"scale": 0.1, "mask_filter_value": -2.0}])
def test_packed_attention(padding, options):
    inputs = normal(BATCH, 3, 10), *PROJECTION, padding, None, normal(1, HEADS, 3, 3)
    agrees("com.microsoft.Attention", *inputs, num_heads=HEADS, **options)


@pytest.mark.parametrize("padding", paddings(7)[:3])
def test_packed_attention_with_a_cache(padding):
    inputs = normal(BATCH, 3, 10), *PROJECTION, padding, normal(2, BATCH, HEADS, 4, SIZE)
    agrees("com.microsoft.Attention", *inputs, outputs=2, num_heads=HEADS, unidirectional=1)


def test_packed_attention_with_narrow_values():
    inputs = normal(BATCH, 3, 10), normal(10, 20), normal(20)
    agrees("com.microsoft.Attention", *inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 4])


def test_quantized_attention():
    inputs = codes(np.uint8, BATCH, 3, 10), codes(np.uint8, 10, 3 * HIDDEN), PROJECTION[1]
    rest = np.float32(0.01), np.float32(0.003), paddings(3)[1], np.uint8(128), np.uint8(120)
    agrees("com.microsoft.QAttention", *inputs, *rest, num_heads=HEADS)


@pytest.mark.parametrize("padding", paddings(5))
@pytest.mark.parametrize("bias", [None, normal(3 * HIDDEN)])
def test_cross_attention(padding, bias):
    inputs = merged(3), merged(5, seed=1), merged(5, seed=2), bias, padding, normal(BATCH, 1, 3, 5)
    agrees("com.microsoft.MultiHeadAttention", *inputs, num_heads=HEADS)


def test_cross_attention_on_cached_keys():
    inputs = merged(3), headed(5, seed=1), headed(5, seed=2), normal(3 * HIDDEN)
    agrees("com.microsoft.MultiHeadAttention", *inputs, num_heads=HEADS)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("outputs", [3, 4])
def test_multi_head_attention_with_a_cache(causal, outputs):
    new = [merged(3, seed=seed) for seed in range(3)]
    rest = None, None, normal(1, HEADS, 3, 7), headed(4, seed=1), headed(4, seed=2)
    options = {"num_heads": HEADS, "unidirectional": causal, "outputs": outputs}
    agrees("com.microsoft.MultiHeadAttention", *new, *rest, **options)


def group_query(new, cached, lengths, *rest, packed=False):
    batch = len(lengths)
    qkv = [merged(new, heads, seed, batch) for seed, heads in enumerate([HEADS, SHARED, SHARED])]
    if packed:
        qkv = np.concatenate(qkv, 2), None, None
    # Only rows that hold tokens are defined.
    held = np.arange(cached)[:, None] < np.reshape(lengths, (-1, 1, 1, 1)) - new
    past = [headed(cached, SHARED, seed, batch) * held for seed in (1, 2)]
    sizes = np.int32(lengths) - 1, np.int32(max(lengths))
    return "com.microsoft.GroupQueryAttention", *qkv, *past, *sizes, *rest


GROUPS = {"num_heads": HEADS, "kv_num_heads": SHARED, "outputs": 3}
STEPS = {
    "prompt": (5, 0, [5, 5]),
    "next token": (1, 6, [7, 7]),
    "ragged batch": (1, 6, [7, 4]),
    "later chunk": (3, 4, [7]),
    "cache with spare room": (1, 12, [7, 4]),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"local_window_size": 3},
        {"softcap": 1.5, "scale": 0.4},
        {"smooth_softmax": 1},
        {"causal": 0},
    ],
)
def test_group_query_attention(step, options):
    agrees(*group_query(*STEPS[step]), **GROUPS, **options)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("interleaved", [0, 1])
def test_packed_group_query_attention_with_rotation(step, interleaved):
    inputs = group_query(*STEPS[step], *tables(), packed=True)
    agrees(*inputs, **GROUPS, do_rotary=1, rotary_interleaved=interleaved)


@pytest.mark.parametrize("step", ["prompt", "next token"])
def test_group_query_attention_with_positions_bias_and_sinks(step):
    new, _, lengths = STEPS[step]
    positions = np.arange(new) + np.int64([[9], [2]])
    rest = *tables(), positions, normal(BATCH, HEADS, new, lengths[0]), normal(HEADS)
    agrees(*group_query(*STEPS[step], *rest), **GROUPS, do_rotary=1)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("options", [{}, {"local_window_size": 3, "softcap": 1.5}])
def test_group_query_attention_reports_its_scores(stage, options):
    inputs = group_query(*STEPS["later chunk"], None, None, None, normal(1, HEADS, 3, 7))
    agrees(*inputs, **GROUPS | {"outputs": 4}, qk_output=stage, **options)


SELF = "com.microsoft.Attention", normal(BATCH, 3, 10), *PROJECTION


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (("Attention", headed(3), *[headed(3, 3)] * 2), {}, "cannot share"),
        (("Attention", *[merged(3)] * 3), {}, "q_num_heads"),
        (("Attention", *[headed(3)] * 3, None, headed(1)), {}, "go together"),
        (("Attention", *[headed(3)] * 3, normal(3, 4)), {}, "mask is for 4 keys"),
        (("RotaryEmbedding", headed(1), *tables(), np.int64([[20], [0]])), {}, "20"),
        (("RotaryEmbedding", headed(1), *tables(1), np.int64([[0], [0]])), {}, "reshape"),
        (SELF, {"num_heads": HEADS, "do_rotary": 1}, "do_rotary"),
        (SELF, {"num_heads": 0}, "num_heads"),
        (("com.microsoft.MultiHeadAttention", merged(3)), {"num_heads": HEADS}, "packed"),
        (group_query(1, 6, [7]), GROUPS | {"sliding_window_cache": 1}, "sliding_window_cache"),
        (group_query(1, 6, [7]), GROUPS | {"k_quant_type": "PER_TENSOR"}, "kv_cache_bit_width"),
        (
            group_query(1, 2, [7]),
            GROUPS | {"sliding_window_cache": 1, "local_window_size": 3},
            "cannot hold a window of 3",
        ),
    ],
)
def test_errors_name_their_cause(inputs, options, message):
    model, feeds = single(*inputs, opset=23, **options)
    with pytest.raises(graphkiln.Error, match=message):
        graphkiln.load(model).run(feeds)


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes"),
    [
        ("Attention", [(2, 3, 4, 8)] * 3, {"is_causal": 1}),
        ("Attention", [(2, 4, 16), (2, 5, 8), (2, 5, 8)], {"q_num_heads": 4, "kv_num_heads": 2}),
        ("RotaryEmbedding", [(2, 3, 4, 8), (2, 4, 4), (2, 4, 4)], {}),
        ("RotaryEmbedding", [(2, 4, 24), (2, 4, 4), (2, 4, 4)], {"num_heads": 3}),
    ],
)
def test_ranks_may_be_unknown_at_load(op_type, shapes, attributes):
    inputs = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    model, feeds = single(op_type, *inputs, opset=23, **attributes)
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    check(model, feeds)
    with pytest.raises(graphkiln.InputError, match='"node"'):
        graphkiln.load(model).run(feeds | {"x0": inputs[0][None]})


@pytest.mark.parametrize("shared", [HEADS, SHARED])
def test_only_the_mask_turns_a_row_into_zeros(shared):
    q, k, v = headed(3), headed(5, shared, 1), headed(5, shared, 2)
    mask = np.zeros((3, 5), np.float32)
    mask[1] = -np.inf
    model, feeds = single("Attention", q, k, v, mask, opset=23)
    expected = graphkiln.load(model, optimize=False).run(feeds)["y0"]
    assert np.isfinite(expected).all()
    assert not expected[:, :, 1].any()
    k[0, 0, 2, 0] = expected[0, : HEADS // shared, ::2] = np.nan
    assert "ai.graphkiln.Attention" in check(fix_shapes(model, feeds), feeds, [expected])
