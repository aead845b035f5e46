"""MoE and QMoE."""

import numpy as np
import pytest
from experts import mixture
from harness import assert_close, check, normal, reference
from onnx import numpy_helper

import graphkiln

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.8}
ACTIVATIONS = [{"activation_type": name} for name in ("relu", "gelu", "silu", "identity")]


def weights_of(model):
    return {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}


def replace(model, name, array):
    (old,) = (x for x in model.graph.initializer if x.name == name)
    old.CopyFrom(numpy_helper.from_array(array, name))


@pytest.mark.parametrize("options", [*ACTIVATIONS, SWIGLU, CLAMPED], ids=str)
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("normalize", [0, 1])
def test_activations_and_routing(options, bits, normalize):
    check(*mixture((2, 5), 32, 48, bits=bits, k=2, normalize_routing_weights=normalize, **options))


def dequantized(model, bits, block):
    """The float weights of fc1 and fc2, by the formula in the operator's schema."""

    def unpack(packed, count):
        fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
        return np.float32(fields.reshape(*packed.shape[:-1], -1)[..., :count])

    given = weights_of(model)
    for weights, scales, zeros in (("x2", "x3", "x11"), ("x5", "x6", "x12")):
        values, scales = unpack(given[weights], None), given[scales]
        zeros = unpack(given[zeros], scales.shape[-1]) if zeros in given else 2 ** (bits - 1)
        spread = [np.broadcast_to(np.float32(x), scales.shape) for x in (zeros, scales)]
        spread = [
            x.repeat(block, 2)[..., : values.shape[2]] if block else x[..., None] for x in spread
        ]
        yield (values - spread[0]) * spread[1]


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("block", [None, 16, 32, 64])
@pytest.mark.parametrize("zeros", [False, True])
def test_quantized_weights(bits, block, zeros):
    sizes, options = ((7,), 64, 96), SWIGLU | {"k": 3, "normalize_routing_weights": 1}
    model, feeds = mixture(*sizes, bits=bits, block=block, zeros=zeros, **options)
    plain, _ = mixture(*sizes, **options)
    for name, array in zip(("x2", "x4"), dequantized(model, bits, block), strict=True):
        replace(plain, name, array)
    check(model, feeds, reference(plain, feeds))
    # ONNX Runtime takes whole blocks only, and rounds the rows for blocks of bytes.
    if block != 64:
        check(model, feeds, tolerance=0.03 if bits == 8 and block else 1e-5)


@pytest.mark.parametrize("normalize", [0, 1])
def test_router_weights(normalize):
    shares = np.abs(normal(6, 4))
    shares[2] = 0
    options = SWIGLU | {"k": 2, "normalize_routing_weights": normalize}
    check(*mixture((6,), 32, 32, bits=4, router_weights=shares, **options))


@pytest.mark.parametrize("name", ["swiglu", "geglu", "silu", "relu2"])
@pytest.mark.parametrize("fusion", [0, 1, 2])
def test_gates_that_onnx_runtime_has_only_for_cuda(name, fusion):
    fusion = fusion if name.endswith("glu") else 0
    model, feeds = mixture((5,), 16, 24, fc3=not fusion, activation_type=name, swiglu_fusion=fusion)
    w, best = weights_of(model), feeds["x1"].argmax(1)

    def project(x, weights, bias):
        return np.einsum("tk,tnk->tn", x, w[weights][best]) + w[bias][best]

    both = project(feeds["x0"], "x2", "x3")
    if fusion == 0:
        gate, up = both, project(feeds["x0"], "x6", "x7")
    else:
        gate, up = (both[:, ::2], both[:, 1::2]) if fusion == 1 else np.split(both, 2, 1)
    gelu = gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)))
    gate = {"geglu": gelu, "relu2": np.maximum(gate, 0) ** 2}.get(name, gate / (1 + np.exp(-gate)))
    scores = np.exp(feeds["x1"])
    check(model, feeds, [project(gate * up, "x4", "x5") * (scores.max(1) / scores.sum(1))[:, None]])


@pytest.mark.parametrize("bits", [None, 4])
def test_float16_ties_no_bias_and_weights_that_are_fed(bits):
    options = SWIGLU | {"k": 2, "bits": bits}
    check(*mixture((9,), 32, 32, dtype=np.float16, **options), tolerance=3e-3)
    check(*mixture((9,), 32, 32, constant=False, **options))
    model, feeds = mixture((9,), 32, 32, bias=False, **options)
    check(model, feeds | {"x1": np.round(feeds["x1"] / 2)})
    check(model, {name: x[:0] for name, x in feeds.items()}, [np.zeros((0, 32), np.float32)])


def test_only_the_chosen_experts_are_read():
    model, feeds = mixture((9,), 32, 32, k=2)
    feeds["x1"][:, 1] = -9
    expected = reference(model, feeds)
    weights = weights_of(model)["x2"].copy()
    weights[1] = np.nan
    replace(model, "x2", weights)
    feeds["x1"][4, 0] = expected[0][4] = np.nan
    check(model, feeds, expected)


@pytest.mark.parametrize("bits", [None, 4])
def test_saving_and_exporting(bits, tmp_path):
    model, feeds = mixture((2, 3), 32, 64, bits=bits, block=32, zeros=True, k=2, **CLAMPED)
    loaded, expected = graphkiln.load(model), reference(model, feeds)
    loaded.save(tmp_path / "m.kiln")
    check(tmp_path / "m.kiln", feeds, expected)
    assert_close(reference(loaded.to_onnx(), feeds), expected)


@pytest.mark.parametrize(
    ("message", "options", "changes"),
    [
        ("choose 5 of 4", {"k": 5}, {}),
        ("choose 0", {"k": 0}, {}),
        ("use_sparse_mixer", {"use_sparse_mixer": 1}, {}),
        ("swiglu_fusion", {"activation_type": "swiglu"}, {}),
        ("is unknown", {"activation_type": "mish"}, {}),
        ("quant_type", {"bits": 4, "quant_type": "fp4"}, {}),
        ("weights_prepacked", {"bits": 4, "weights_prepacked": 1}, {}),
        ("3 bits", {"bits": 3}, {}),
        ("block_size", {"bits": 4, "block": 8}, {}),
        ("but needs", {}, {"x0": normal(3, 16)}),
        ("but needs", {}, {"x1": normal(2, 4)}),
        ("but needs", {}, {"x1": normal(3, 5)}),
        ("but needs", {"constant": False}, {"x3": normal(4, 31)}),
        ("but needs", {"constant": False, "bits": 4, "block": 16}, {"x3": normal(4, 32, 1)}),
    ],
)
@pytest.mark.parametrize("optimize", [False, True])
def test_refusals(message, options, changes, optimize):
    model, feeds = mixture((3,), 32, 32, **options)
    with pytest.raises(graphkiln.Error, match=message):
        graphkiln.load(model, optimize=optimize).run(feeds | changes)
