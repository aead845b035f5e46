"""Group normalization, division by a norm and cosine attention, as PyTorch exports them."""

import numpy as np
import pytest
import steps
from harness import assert_close, normal, parse, reference

import graphkiln

F = np.float32
EXTREMES = [np.nan, np.inf, -np.inf]


def unoptimized(model, feeds):
    return list(graphkiln.load(model, optimize=False).run(feeds).values())


def same(model, feeds, tolerance=1e-5):
    """Compares with `optimize=False`. Returns the operators that remain."""
    loaded = graphkiln.load(model)
    assert_close(list(loaded.run(feeds).values()), unoptimized(model, feeds), tolerance)
    return [name.rpartition(".")[2] for name in loaded._core.operator_types()]


def declared(shape):
    return ", ".join(map(str, shape))


def group_norm(shape, groups, before="Identity(x)", dtype=F, **changes):
    """`shape` is that of the normalized value, and may name its sizes."""
    column = (shape[1], *[1] * (len(shape) - 2))
    numbers = {
        "s": normal(groups),
        "b": normal(groups, seed=1),
        "gamma": normal(*column),
        "beta": normal(*column, seed=1),
    }
    weights = {name: x.astype(dtype) for name, x in (numbers | changes).items()}
    free = ", ".join("?" * len(shape)) if "Transpose" in before else declared(shape)
    element = "float" if dtype is F else "float16"
    return parse(
        f"""g ({element}[{free}] x) => (y) {{
            image = {before}  grouped = Reshape(image, target)
            norm = InstanceNormalization<epsilon = 0.01>(grouped, s, b)
            shape = Shape(image)  back = Reshape(norm, shape)
            scaled = Mul(back, gamma)  y = Add(scaled, beta) }}""",
        target=np.array([0, groups, -1]),
        **weights,
    )


def channel_last(shape, groups):
    """The same of an input whose channels lie innermost."""
    order = [0, len(shape) - 1, *range(1, len(shape) - 1)]
    model = group_norm(shape, groups, f"Transpose<perm = {order}>(x)")
    model.graph.input[0].type.tensor_type.shape.dim[-1].dim_value = shape[1]
    return model


@pytest.mark.parametrize("odd", [0.5, *EXTREMES])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 6, 5, 3), 2),
        ((1, 6, 1, 1), 3),
        ((3, 4, 7), 1),
        ((2, 5, 3, 3), 5),
        ((2, 1, 3, 3), 1),
        ((2, 270, 9, 15), 3),
        ((1, 4, 3, 41, 43), 2),
    ],
)
def test_group_norm_in_either_layout(shape, groups, odd):
    x = normal(*shape) + 3 * normal(*shape[:2], *[1] * (len(shape) - 2))
    x.flat[-1] = odd
    free = ("n", shape[1], *"dhw"[: len(shape) - 2])
    last = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    for model, given in [
        (group_norm(shape, groups), x),
        (group_norm(free, groups), x),
        (channel_last(shape, groups), last),
    ]:
        operators = same(model, {"x": given})
        assert "GroupStatistics" in operators
        assert "Reshape" not in operators[: operators.index("GroupStatistics")]


def test_group_norm_keeps_the_layout_of_a_convolution():
    model = group_norm((2, 24, 9, 7), 4, "Conv(x, w)", w=normal(24, 24, 1, 1))
    run = steps.steps_of(model, {"x": normal(2, 24, 9, 7)})
    start = next(i for i, step in enumerate(run) if step.startswith("conv"))
    assert run[start + 1].startswith("group-statistics")
    assert run[start + 2] == "elementwise@1"


def test_a_large_mean_does_not_cancel_the_variance():
    x = normal(1, 8, 70, 70) + 1000
    same(group_norm(x.shape, 2), {"x": x}, 1e-4)
    same(channel_last(x.shape, 2), {"x": np.moveaxis(x, 1, -1).copy()}, 1e-4)


def test_group_norm_of_no_pixels():
    same(group_norm(("n", 6, "length"), 2), {"x": normal(2, 6, 0)})


@pytest.mark.parametrize(
    "changes",
    [
        {"gamma": normal(6)},
        {"beta": normal(6, 1)},
        {"gamma": normal(6, 1, 1, 1)},
        {"gamma": normal(1, 6, 1, 1), "beta": normal(1, 1, 6, 1, 1)},
        {"gamma": np.full((6, 1, 1), np.inf)},
    ],
)
def test_group_norm_absorbs_only_finite_numbers_per_channel(changes):
    assert "GroupStatistics" in same(group_norm((6,) * 4, 2, **changes), {"x": normal(6, 6, 6, 6)})


def test_groups_that_split_a_channel_are_no_group_norm():
    same(group_norm((2, 6, 4, 3), 4), {"x": normal(2, 6, 4, 3)})


def test_group_norm_in_float16():
    x = normal(2, 6, 5, 3).astype(np.float16)
    assert "GroupStatistics" in same(group_norm(x.shape, 2, dtype=np.float16), {"x": x}, 4e-3)


def test_an_exported_group_norm_runs_elsewhere():
    model, feeds = group_norm(("n", 6, "h", "w"), 2), {"x": normal(2, 6, 5, 3)}
    exported = graphkiln.load(model).to_onnx()
    assert [node.op_type for node in exported.graph.node] == ["GroupNormalization"]
    assert_close(reference(exported, feeds), reference(model, feeds))


def division(divisor, axes, shape):
    return parse(
        f"""g (float[{declared(shape)}] x) => (y) {{
            norm = ReduceL2(x, axes)  shape = Shape(x)  {divisor}  y = Div(x, divisor) }}""",
        axes=np.array(axes),
        floor=F(1e-12),
        two=F(2),
    )


@pytest.mark.parametrize("length", [1, 10, 64, 301])
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize(
    "divisor",
    [
        "divisor = Identity(norm)",
        "divisor = Max(norm, floor)",
        "clipped = Clip(norm, floor)  divisor = Expand(clipped, shape)",
    ],
)
def test_division_by_a_norm(divisor, axis, length):
    x = normal(11, length) * F([1, 0, 1e-30, 1e-20, 1e-13, 1e25, 1, 1, 1, 1, 1])[:, None]
    x[6:9, -1] = EXTREMES
    x[9] = 3e38
    feeds = {"x": x if axis == -1 else x.T.copy()}
    model = division(divisor, [axis], "nm")
    expected = unoptimized(model, feeds)[0]
    np.testing.assert_allclose(graphkiln.load(model).run(feeds)["y"], expected, 1e-6)
    assert same(model, feeds) == ["DivideByNorm"]


@pytest.mark.parametrize(
    ("divisor", "axes"),
    [
        ("divisor = Clip(norm, floor, two)", [1]),
        ("divisor = Identity(norm)", [0, 1]),
        ("divisor = ReduceL2<keepdims = 0>(x, axes)", [1]),
    ],
)
def test_other_divisions_stay(divisor, axes):
    assert "DivideByNorm" not in same(division(divisor, axes, (9, 9)), {"x": normal(9, 9)})


PER_HEAD = F([3, 0, -2]).reshape(3, 1, 1)
WINDOWS = """split = Reshape(biased, windows)  once = Add(split, mask)  twice = Add(mask, once)
    scores = Reshape(twice, heads)"""


def attention(masking, factors=PER_HEAD, length=9, width=5, **changes):
    """Two images of two windows each, with three heads."""
    shape = (4, 3, length, width)
    mask = np.where(normal(1, 2, 1, length, length) > 0.5, F(-100), F(0))
    weights = {
        "factors": factors,
        "bias": normal(3, length, length),
        "mask": mask,
        "windows": np.array([2, 2, 3, length, length]),
        "heads": np.array([-1, 3, length, length]),
    }
    inputs = ", ".join(f"float[{declared(shape)}] {name}" for name in "qkv")
    model = parse(
        f"""g ({inputs}) => (y) {{
            keys = Transpose<perm = [0, 1, 3, 2]>(k)  product = MatMul(q, keys)
            scaled = Mul(product, factors)  biased = Add(scaled, bias)  {masking}
            weights = Softmax(scores)  y = MatMul(weights, v) }}""",
        **(weights | changes),
    )
    return model, {name: normal(*shape, seed=i) / F(width**0.25) for i, name in enumerate("qkv")}


@pytest.mark.parametrize("masking", ["scores = Identity(biased)", WINDOWS])
@pytest.mark.parametrize(("length", "width"), [(1, 1), (9, 5), (33, 70)])
@pytest.mark.parametrize("odd", [0.5, *EXTREMES])
def test_attention_with_a_scale_for_each_head(masking, length, width, odd):
    model, feeds = attention(masking, length=length, width=width)
    for image, name in enumerate("qkv"):
        feeds[name][image, :, 0, 0] = odd
    assert "Attention" in same(model, feeds)


@pytest.mark.parametrize(
    ("masking", "changes", "fused"),
    [
        (WINDOWS, {"factors": normal(9, 1)}, True),
        (WINDOWS, {"factors": normal(9)}, False),
        (WINDOWS, {"factors": F([1, np.inf, 1]).reshape(3, 1, 1)}, False),
        (WINDOWS, {"windows": np.array([12, 9, 3, 3]), "mask": normal(9, 1, 3)}, True),
        (WINDOWS, {"heads": np.array([1, 4, 3, 9, 9])}, False),
        (WINDOWS, {"mask": normal(2, 1, 1, 1, 1, 1), "heads": np.array([2, 4, 3, 9, 9])}, False),
        ("scores = Mul(biased, factors)", {}, False),
    ],
)
def test_attention_takes_only_factors_and_reshapes_that_it_can(masking, changes, fused):
    assert ("Attention" in same(*attention(masking, **changes))) == fused
