"""Linear attention, and the operators around it in hybrid language models."""

import numpy as np
import pytest
from harness import assert_close, check, fix_shapes, normal, reference, single
from onnx.reference import ReferenceEvaluator

import graphkiln

RULES = ["linear", "gated", "delta", "gated_delta"]


def contrib(name, *inputs, **options):
    return single(f"com.microsoft.{name}", *inputs, **options)


def operands(heads, rule="gated_delta", length=5, decays=1, betas=None, dtype=np.float32):
    queries, keys, values = heads
    inputs = [
        normal(2, length, queries * 7),
        normal(2, length, keys * 7, seed=1) / 3,
        normal(2, length, values * 5, seed=2),
        normal(2, values, 7, 5),
        -np.abs(normal(2, length, values * decays, seed=3)) if "gated" in rule else None,
        np.abs(normal(2, length, betas or values, seed=4)) / 2 if "delta" in rule else None,
    ]
    return [None if x is None else dtype(x) for x in inputs]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "heads", [(2, 2, 2), (4, 2, 2), (2, 2, 6), (2, 4, 4), (4, 1, 2), (4, 2, 4)]
)
@pytest.mark.parametrize("gates", [{}, {"decays": 7, "betas": 1}])
def test_update_rules_and_shared_heads(rule, heads, gates):
    options = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    check(*contrib("LinearAttention", *operands(heads, rule, **gates), outputs=2, **options))


def test_no_past_a_scale_and_unused_gates():
    q, k, v, _, decay, beta = operands((2, 2, 2))
    options = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear", "scale": 0.3}
    check(*contrib("LinearAttention", q, k, v, None, decay, beta, outputs=2, **options))


@pytest.mark.parametrize("outputs", [2, 3])
@pytest.mark.parametrize("length", [0, 1, 6])
@pytest.mark.parametrize("types", ["ff", "ef", "ee"])
def test_the_standard_form(outputs, length, types):
    inputs = operands((2, 2, 4), length=length, dtype=np.dtype(types[0]).type)
    inputs[3] = inputs[3].astype(types[1])
    options = {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 4, "outputs": outputs}
    model, feeds = single("LinearAttention", *inputs, opset=29, **options)
    check(model, feeds, ReferenceEvaluator(model).run(None, feeds), 1e-5 if types == "ff" else 1e-3)


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("length", [1, 2, 9])
@pytest.mark.parametrize("past", [False, True])
@pytest.mark.parametrize(
    ("taps", "options"), [(1, {}), (3, {"dilation": 2}), (4, {"activation": "silu"})]
)
def test_causal_convolution(channels_last, length, past, taps, options):
    def tensor(length):
        return normal(2, length, 3, 2) if channels_last else normal(2, 6, length)

    state = tensor((taps - 1) * options.get("dilation", 1)) if past else None
    inputs = tensor(length), normal(6, 1, taps), normal(6) if past else None, state
    options = options | {"channels_last": channels_last, "outputs": 2, "constant": [1]}
    check(*contrib("CausalConvWithState", *inputs, **options))


def test_causal_convolution_of_no_tokens():
    x, past = normal(2, 6, 0), normal(2, 6, 3)
    model, feeds = contrib(
        "CausalConvWithState", x, normal(6, 1, 4), None, past, outputs=2, constant=[1]
    )
    check(model, feeds, [x, past])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3)])
def test_gates(dtype, tolerance):
    x, y = dtype(normal(2, 3, 12) * 20), dtype(normal(2, 3, 12, seed=1))
    for model in (
        contrib("LinearAttentionGate", x, normal(12), normal(12, seed=1)),
        contrib("LinearAttentionGate", x, normal(12), normal(12, seed=1), y, outputs=2),
        contrib("GatedRMSNorm", x, dtype(normal(4)), y, epsilon=0.5),
        contrib("GatedRMSNorm", x[0], dtype(normal(12)), y[0], activation="sigmoid"),
        contrib("GatedAdd", x, y, dtype(normal(2, 3, 1))),
    ):
        check(*model, tolerance=tolerance)


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 5, 16), (2, 5, 48)])
@pytest.mark.parametrize(
    "options",
    [
        {"mrope_section": [4, 3, 1], "num_heads": 3},
        {"mrope_section": [1, 5, 2], "interleaved": 1, "num_heads": 3},
        {"mrope_section": [2, 1, 1], "rotary_embedding_dim": 8, "num_heads": 3, "scale": 1.5},
    ],
)
def test_multimodal_rotary_embedding(layout, shape, options):
    positions = np.random.default_rng(0).integers(0, 20, (3, 2, 5))
    tables = [normal(20, sum(options["mrope_section"]), seed=seed) for seed in (0, 1)]
    inputs = normal(*shape), positions, *tables
    check(*contrib("MRotaryEmbedding", *inputs, constant=[2, 3], mrope_layout=layout, **options))


@pytest.mark.parametrize("tokens", [(2, 3), (6,)])
@pytest.mark.parametrize("gate", ["none", "qwen", "kda", "sigmoid"])
@pytest.mark.parametrize("per_key", [(), (8,)])
def test_gated_delta_net(tokens, gate, per_key):
    q, k = normal(*tokens, 2, 8), normal(*tokens, 2, 8, seed=1)
    k[0] *= 1e-4
    gates = -np.abs(normal(*tokens, 4, *per_key)), normal(*tokens, 4, seed=1)
    rates = [] if gate == "none" else [normal(4), normal(4, *per_key, seed=1)]
    inputs = q, k, normal(*tokens, 4, 6), None, *gates, normal(2, 4, 6, 8), *rates
    options = {"gate_activation": gate, "beta_activation": "sigmoid", "qk_l2_norm": 1}
    model, feeds = contrib("GatedDeltaNet", *inputs, outputs=2, **options)
    check(fix_shapes(model, feeds), feeds)
    check(model, feeds)  # with the heads counted in the run


def test_saving_and_exporting(tmp_path):
    convolved = normal(2, 6, 5), normal(6, 1, 4), normal(6), normal(2, 6, 3)
    for model, feeds in (
        contrib("LinearAttention", *operands((2, 2, 4)), outputs=2, q_num_heads=2, kv_num_heads=4),
        contrib("CausalConvWithState", *convolved, outputs=2, constant=[1, 2], activation="silu"),
    ):
        loaded, expected = graphkiln.load(model), reference(model, feeds)
        loaded.save(tmp_path / "m.kiln")
        check(tmp_path / "m.kiln", feeds, expected)
        assert_close(reference(loaded.to_onnx(), feeds), expected)


@pytest.mark.parametrize(("outputs", "opset"), [(2, 27), (3, 29)])
def test_an_export_takes_the_oldest_opset_with_its_outputs(outputs, opset):
    options = {"q_num_heads": 2, "kv_num_heads": 2, "outputs": outputs, "opset": 29}
    model, _ = single("LinearAttention", *operands((2, 2, 2)), **options)
    assert graphkiln.load(model).to_onnx().opset_import[0].version == opset


@pytest.mark.parametrize(
    ("message", "options", "changes"),
    [
        ("do not fit", {"q_num_heads": 3}, {}),
        ("do not fit", {"kv_num_heads": 0}, {}),
        ("state_window", {"state_window": 2}, {}),
        ("does not hold", {}, {0: normal(2, 5, 13)}),
        ("does not fit", {}, {1: normal(2, 5, 21)}),
        ("does not fit", {}, {1: normal(2, 5, 0)}),
        ("but needs", {}, {2: normal(2, 4, 20)}),
        ("but needs", {}, {3: normal(2, 4, 5, 7)}),
        ("but needs", {}, {4: normal(2, 5, 8)}),
        ("but needs", {}, {5: normal(2, 5, 2)}),
        ("needs a decay", {}, {4: None}),
    ],
)
def test_refusals(message, options, changes):
    inputs = [changes.get(i, x) for i, x in enumerate(operands((2, 2, 4)))]
    options = {"q_num_heads": 2, "kv_num_heads": 4} | options
    model, feeds = contrib("LinearAttention", *inputs, outputs=2, **options)
    with pytest.raises(graphkiln.Error, match=message):
        graphkiln.load(model).run(feeds)
