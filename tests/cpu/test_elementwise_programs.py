"""Element-wise operators fuse, and keep the layout of their operands."""

import numpy as np
import pytest
from harness import check, normal, parse, single

import graphkiln

F = np.float32
FUSING = [
    *(f"e = {op}(c)" for op in ("Elu", "Selu", "Celu", "Softsign", "Shrink", "ThresholdedRelu")),
    *(f"e = {op}(c)" for op in ("Floor", "Ceil", "Round", "Sign", "Mish", "HardSigmoid")),
    "e = Elu<alpha = 0.3>(c)",
    "e = Celu<alpha = 2.0>(c)",
    "e = Selu<alpha = 0.5, gamma = 3.0>(c)",
    "e = Shrink<bias = 1.0, lambd = 2.0>(c)",
    "a = Abs(c)  e = Pow(a, half)",
    "e = Pow(half, c)",
    *(
        f"t = {test}(c, half)  n = Neg(c)  e = Where(t, n, half)"
        for test in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
    ),
]
PORTABLE = [
    "e = Atan(c)",
    "i = Cast<to = 6>(c)  s = Mul(i, channels)  m = BitwiseNot(s)  e = Cast<to = 1>(m)",
    "d = Cast<to = 11>(c)  r = Relu(d)  e = Cast<to = 1>(r)",
    "t = Less(c, half)  u = IsNaN(c)  v = Or(t, u)  n = Not(v)  e = Where(n, c, half)",
    "q = QuantizeLinear(c, scales)  e = DequantizeLinear(q, scales)",
    "q = QuantizeLinear<axis = 2>(c, rows)  e = DequantizeLinear<axis = 2>(q, rows)",
    """q = QuantizeLinear<axis = 3, block_size = 4>(c, blocks)
       e = DequantizeLinear<axis = 3, block_size = 4>(q, blocks)""",
    "q = QuantizeLinear<output_dtype = 5>(c, half)  e = DequantizeLinear(q, half)",
    'e = Pad<mode = "reflect">(c, pads)',
]


def between_convolutions(body):
    """The first convolution is exact, so that steps fall alike in every engine."""
    model = parse(
        f"g (float[2, 16, 5, 6] x) => (y) {{ c = Conv(x, w)  {body}  y = Conv(e, w) }}",
        21,
        w=np.round(normal(16, 16, 1, 1)) / 2,
        half=F(0.5),
        channels=np.arange(16, dtype=np.int32).reshape(16, 1, 1),
        scales=F(2) ** -(np.arange(16, dtype=F) % 3),
        rows=F([1, 0.5, 2, 0.25, 4]),
        blocks=F(2) ** np.round(normal(2, 16, 5, 2)),
        pads=np.int64([0, 0, 1, 2, 0, 0, 3, 0]),
    )
    return model, {"x": np.round(normal(2, 16, 5, 6) * 2) / 4}


@pytest.mark.parametrize("body", FUSING)
def test_an_activation_joins_the_epilogue(body):
    assert check(*between_convolutions(body)) == ["graphkiln.Conv"] * 2


@pytest.mark.parametrize("body", PORTABLE)
def test_a_portable_kernel_stays_channel_last(body):
    model, feeds = between_convolutions(body)
    check(model, feeds)
    loaded = graphkiln.load(model)
    steps = loaded._core.profile(loaded._executable.ordered(feeds))
    kernels = ("portable", "quantize", "dequantize")  # a scale for each long slice is tuned
    portable = [i for i, step in enumerate(steps) if step[1] in kernels]
    assert {step[-1] for step in steps[portable[0] - 1 : portable[-1] + 2]} == {1}
    # Beside the image on its way in and out, only a full-size constant may be transposed.
    assert [step[1] for step in steps[2:-1]].count("copy") <= ("blocks" in body)


@pytest.mark.parametrize("body", [*FUSING, "e = Expm1(c)", "e = Log1p(c)"])
def test_a_program_agrees_with_the_portable_kernels_everywhere(body):
    sizes = [np.arange(0, 40, 0.125), np.geomspace(2e-38, 3e38, 900), [2**23 - 0.5, np.inf]]
    x = F([*np.concatenate(sizes), *-np.concatenate(sizes), np.nan])
    model = parse(f"g (float[N] c) => (e) {{ {body} }}", 29, half=F(0.5))
    tuned, plain = (graphkiln.load(model, optimize=optimize) for optimize in (True, False))
    assert tuned._core.operator_types() == ["graphkiln.Elementwise"]
    actual, expected = tuned.run({"c": x})["e"], plain.run({"c": x})["e"]
    np.testing.assert_allclose(actual, expected, 1e-5 if "Mish" in body else 1e-6, 1e-37)
    zeros = (expected == 0) & (actual == 0)
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def test_celu_without_a_negative_part():
    x = np.float32([-2, 0, 3])
    check(*single("Celu", x, alpha=0.0), [np.float32([0, 0, 3])])
