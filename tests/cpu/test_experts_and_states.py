"""Grouped products, linear attention and causal convolution."""

import numpy as np
import pytest
import steps
from experts import mixture
from harness import normal, reference, single

import graphkiln

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}


@pytest.mark.parametrize("tokens", [1, 7, 330])
@pytest.mark.parametrize(("bits", "kind"), [(None, "f32"), (4, "q4"), (8, "q8")])
def test_mixtures_of_experts(tokens, bits, kind):
    block = 32 if bits == 4 else None
    model, feeds = mixture((tokens,), 160, 32, 3, bits=bits, block=block, zeros=True, **SWIGLU)
    product = f"grouped-matmul:{kind}"
    runs = f"route {product} {product} elementwise {product} elementwise reduce"
    steps.check(model, feeds, runs=runs)
    one, three = (graphkiln.load(model, threads=n).run(feeds)["y0"] for n in (1, 3))
    np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize("tokens", [1, 40])
def test_experts_that_may_round_their_rows(tokens):
    def model(level):
        return mixture((tokens,), 160, 96, bits=4, block=32, accuracy_level=level, **SWIGLU)

    exact, theirs = reference(*model(0))[0], reference(*model(4))[0]
    ours = graphkiln.load(model(4)[0]).run(model(4)[1])["y0"]
    assert sum(step.startswith("grouped-matmul:i8q4") for step in steps.steps_of(*model(4))) == 3
    assert np.linalg.norm(ours - exact) <= np.linalg.norm(theirs - exact)


@pytest.mark.parametrize("rows", [1, 250])
@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(("storage", "kind"), [(np.float32, "f32"), (np.float16, "f16")])
def test_grouped_matmul(rows, transposed, storage, kind):
    x, w, bias = normal(rows, 803), np.float32(storage(normal(3, 803, 133))), normal(3, 133)
    groups = np.random.default_rng(0).choice([0, 2], (rows, 2))
    expected = (x @ w + bias[:, None])[groups, np.arange(rows)[:, None]]
    inputs = x, w.transpose(0, 2, 1) if transposed else w, groups, bias
    model, feeds = single("GroupedMatMul", *inputs, constant=[1, 3], transB=transposed, opset=29)
    steps.check(model, feeds, [expected], runs=f"grouped-matmul:{kind}")
    for wrong in (-1, 3):
        with pytest.raises(graphkiln.Error, match="out of range for 3 groups"):
            graphkiln.load(model).run(feeds | {"x2": np.full_like(groups, wrong)})


@pytest.mark.parametrize(("keys", "values"), [(1, 1), (19, 70), (128, 128)])
@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize("per_key", [False, True])
def test_linear_attention(keys, values, length, per_key):
    q, k = (normal(2, length, 2 * keys, seed=seed) / keys**0.5 for seed in (0, 1))
    decay = -np.abs(normal(2, length, 4 * keys if per_key else 4)) / 4
    beta = np.abs(normal(2, length, 4, seed=1)) / 4
    inputs = q, k, normal(2, length, 4 * values, seed=2), normal(2, 4, keys, values), decay, beta
    options = {"outputs": 2, "q_num_heads": 2, "kv_num_heads": 4}
    steps.check(
        *single("com.microsoft.LinearAttention", *inputs, **options), runs="linear-attention"
    )


@pytest.mark.parametrize("length", [1, 30])
def test_causal_convolution(length):
    inputs = normal(2, 37, length), normal(37, 1, 4), normal(37), normal(2, 37, 3)
    options = {"outputs": 2, "constant": [1, 2], "activation": "silu"}
    steps.check(*single("com.microsoft.CausalConvWithState", *inputs, **options), runs="depthwise")
