"""Operators whose expansions need a rank that only the run can tell."""

import numpy as np
import onnx
import pytest
from harness import assert_close, check, codes, normal, parse, reference, single

import graphkiln


def without_ranks(model):
    bare = onnx.ModelProto.FromString(model.SerializeToString())
    for value in bare.graph.input:
        value.type.tensor_type.ClearField("shape")
    return bare


def after_squeeze(node):
    """PyTorch exports `squeeze(1)` so, since it keeps an axis whose size is not one."""
    return parse(
        f"""g (float[a, b, c, 8] x) => (y) {{
            shape = Shape(x)
            size = Gather(shape, one)
            is_one = Equal(size, one)
            s = If(is_one) <
                then_branch = t () => (squeezed) {{ squeezed = Squeeze(x, one) }},
                else_branch = e () => (kept) {{ kept = Identity(x) }}>
            y = {node}
        }}""",
        one=np.int64([1]),
        w=normal(8, 5),
    )


@pytest.mark.parametrize(
    "node",
    [
        'Einsum<equation = "...i,ij->...j">(s, w)',
        'Einsum<equation = "...ik,...jk">(s, s)',
        "com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(s, s)",
        "com.microsoft.MultiHeadAttention<num_heads = 2>(x_as_query, s, s)",
    ],
)
def test_one_model_serves_each_rank(node, tmp_path):
    model = after_squeeze(node)
    if "x_as_query" in node:
        # Keys of three axes hold both heads side by side; those of four have one to an axis.
        model.graph.input.append(onnx.helper.make_tensor_value_info("x_as_query", 1, [2, 3, None]))
    loaded = graphkiln.load(model)
    loaded.save(tmp_path / "m.kiln")
    others = tmp_path / "m.kiln", loaded.to_onnx()
    engines = [loaded, graphkiln.load(model, optimize=False), *map(graphkiln.load, others)]
    for size in (1, 2, 1):
        feeds = {"x": normal(2, size, 4, 8)}
        if "x_as_query" in node:
            feeds["x_as_query"] = normal(2, 3, 8 * size)
        for engine in engines:
            assert_close([engine.run(feeds)["y"]], reference(model, feeds))


def attention(*more, **attributes):
    heads = (normal(2, 2, 3, 4, seed=seed) for seed in range(3))
    return single("Attention", *heads, *more, opset=23, **attributes)


def quantized(*shape, scales=()):
    return codes(np.uint8, *shape), np.full(scales, 0.02, np.float32), np.full(scales, 9, np.uint8)


X, MERGED = normal(2, 3, 4), normal(2, 3, 8)
PAST, ANGLES = normal(2, 2, 5, 4), normal(8, 2)
RESULT = np.float32(8), np.uint8(3)
CASES = {
    "mask of 2 axes": attention(normal(3, 3)),
    "mask of 4 axes": attention(normal(2, 1, 3, 3) > -1),
    "past": attention(None, PAST, PAST, outputs=3),
    "merged heads": single(
        "Attention", MERGED, MERGED, MERGED, q_num_heads=2, kv_num_heads=2, opset=23
    ),
    "rotary with a count of heads": single(
        "RotaryEmbedding", PAST, normal(2, 5, 2), normal(2, 5, 2, seed=1), num_heads=2, opset=23
    ),
    "padding and past": single(
        "com.microsoft.MultiHeadAttention", MERGED, MERGED, MERGED, None, np.int32([8, 6]),
        normal(1, 2, 3, 8), PAST, PAST, num_heads=2, outputs=3,
    ),
    "projections": single(
        "com.microsoft.Attention", MERGED, normal(8, 24), normal(24),
        np.int32([[1, 1, 0], [1, 0, 0]]), num_heads=2,
    ),
    "rotary by positions": single(
        "com.microsoft.RotaryEmbedding", MERGED, np.int64([2]), ANGLES, ANGLES, num_heads=2
    ),
    "grouped queries": single(
        "com.microsoft.GroupQueryAttention", normal(1, 1, 32), normal(1, 1, 16), normal(1, 1, 16),
        normal(1, 1, 4, 16), normal(1, 1, 4, 16), np.int32([4]), np.int32(5),
        num_heads=2, kv_num_heads=1, outputs=3,
    ),
    "delta net": single(
        "com.microsoft.GatedDeltaNet", normal(2, 3, 2, 8), normal(2, 3, 2, 8, seed=1),
        normal(2, 3, 4, 6), None, -np.abs(normal(2, 3, 4)), normal(2, 3, 4), normal(2, 4, 6, 8),
        qk_l2_norm=1, outputs=2,
    ),
    "quantized product": single("QLinearMatMul", *quantized(3, 4), *quantized(4, 2), *RESULT),
    "quantized convolution": single(
        "QLinearConv", *quantized(1, 2, 4, 4), *quantized(3, 2, 2, 2, scales=(3,)), *RESULT
    ),
    "training": single(
        "BatchNormalization", X, *[np.abs(normal(3))] * 4, training_mode=1, outputs=3
    ),
    "extractor": single("ai.onnx.ml.ArrayFeatureExtractor", normal(4), np.int64([3, 1])),
    "vectorizer": single(
        "ai.onnx.ml.FeatureVectorizer", *[normal(1, 2), normal(3)] * 6, inputdimensions=[2] * 12
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_no_input_needs_a_declared_rank(name):
    model, feeds = CASES[name]
    check(without_ranks(model), feeds, reference(model, feeds))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...,...->...", [(), (2, 3)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("...ij,jk,...kl", [(2, 3, 4), (4, 2), (2, 5)]),
        ("...ij,...jk,...kl,...l,...i->...k", [(2, 3, 4), (4, 2), (1, 2, 5), (5,), (7, 1, 3)]),
    ],
)
def test_ellipses_of_any_length(equation, shapes):
    operands = [normal(*shape) for shape in shapes]
    model, feeds = single("Einsum", *operands, equation=equation)
    check(without_ranks(model), feeds, [np.einsum(equation, *operands)])


def test_broadcasting_before_opset_7():
    model, feeds = single("Add", X, normal(3), broadcast=1, axis=1, opset=6)
    check(without_ranks(model), feeds, [X + normal(3)[:, None]])


def test_a_rank_that_the_node_cannot_take_fails_in_the_run():
    model, feeds = single("Einsum", normal(2, 2), equation="...ij->...ji")
    loaded = graphkiln.load(without_ranks(model))
    for rank, needed in ((1, 2), (9, 8)):
        message = f'^Einsum "node": its input has {rank} axes, but needs {needed}'
        with pytest.raises(graphkiln.InputError, match=message):
            loaded.run({"x0": normal(*[2] * rank)})
    assert_close(loaded.run(feeds)["y0"], feeds["x0"].T)


def test_operands_after_one_of_unknown_rank_are_checked():
    model, _ = single("Einsum", normal(2, 3), normal(), equation="ij,jk")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(graphkiln.ModelError, match="needs 2 axes"):
        graphkiln.load(model)


def test_a_node_that_no_rank_suits_is_refused_for_its_own_fault():
    with pytest.raises(graphkiln.ModelError, match="qk_matmul_output_mode 7"):
        graphkiln.load(without_ranks(attention(qk_matmul_output_mode=7)[0]))


@pytest.mark.parametrize("grouped", [0, 1])
@pytest.mark.parametrize("unknown", [0, 1, 2])
def test_a_decomposition_gets_only_ranks_that_its_shape_rule_takes(unknown, grouped):
    def attention(*operands):
        model, feeds = single("ai.graphkiln.Attention", *operands, grouped=grouped)
        model.opset_import.add(domain="ai.graphkiln", version=1)
        expected = graphkiln.load(model).run(feeds)["y0"] if operands[1].ndim else None
        model.graph.input[unknown].type.tensor_type.ClearField("shape")
        return graphkiln.load(model, optimize=False).run(feeds)["y0"], expected

    q, k = normal(1, 2, 3, 4), normal(1, 2, 5, 4)
    assert_close(*attention(q, k, k))
    with pytest.raises(graphkiln.Error):
        attention(q, np.array(1, np.float32), k)
