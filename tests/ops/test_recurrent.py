import numpy as np
import pytest
from harness import check, normal, reference, single
from spatial import refused

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def operands_of(op_type, directions=1, lengths=(4, 0, 2)):
    """Every input of a layer of 4 steps, 3 sequences, 6 features and 5 hidden units."""
    width = 5 * GATES[op_type]
    weights = [normal(directions, *shape) / 2 for shape in [(width, 6), (width, 5), (2 * width,)]]
    operands = [normal(4, 3, 6), *weights, np.array(lengths, np.int32), normal(directions, 3, 5)]
    if op_type == "LSTM":
        operands += [normal(directions, 3, 5, seed=1), normal(directions, 15)]
    return operands


def layer(op_type, operands, **attributes):
    outputs = 3 if op_type == "LSTM" else 2
    return single(op_type, *operands, outputs=outputs, hidden_size=5, **attributes)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {}),
        ("RNN", {"clip": 0.5}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.5}),
        ("LSTM", {"opset": 7}),
        ("LSTM", {"input_forget": 1, "clip": 0.5}),
    ],
)
def test_both_layouts(op_type, attributes, direction):
    operands = operands_of(op_type, 2 if direction == "bidirectional" else 1)
    check(*layer(op_type, operands[:3], direction=direction, **attributes))
    model, feeds = layer(op_type, operands, direction=direction, **attributes)
    y, *states = reference(model, feeds)
    check(model, feeds, [y, *states])
    swapped = [x.swapaxes(0, 1) if i in (0, 5, 6) else x for i, x in enumerate(operands)]
    model, feeds = layer(
        op_type, swapped, direction=direction, layout=1, **attributes | {"opset": 14}
    )
    check(model, feeds, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)])


@pytest.mark.parametrize(
    ("activations", "alphas", "betas"),
    [
        (["HardSigmoid", "Relu", "Softsign", "Sigmoid", "Elu", "ScaledTanh"], 3, 2),
        (["Softsign", "Affine", "LeakyRelu", "Tanh", "Softplus", "ThresholdedRelu"], 3, 1),
    ],
)
def test_activations_consume_their_parameters_in_order(activations, alphas, betas):
    attributes = {
        "activations": activations,
        "activation_alpha": [0.3, 0.8, 0.1][:alphas],
        "activation_beta": [0.4, 0.9][:betas],
    }
    check(*layer("LSTM", operands_of("LSTM", 2), direction="bidirectional", **attributes))


def test_float64_and_an_unstated_hidden_size():
    operands = operands_of("GRU")[:4]
    expected = [y.astype(np.float64) for y in reference(*layer("GRU", operands))]
    check(*single("GRU", *(x.astype(np.float64) for x in operands), outputs=2), expected)


@pytest.mark.parametrize(
    ("message", "operands", "attributes"),
    [
        ("length of 5", operands_of("GRU", lengths=(1, 5, 1)), {}),
        ("length of -1", operands_of("GRU", lengths=(1, -1, 1)), {}),
        ("but needs", operands_of("GRU", lengths=(1, 1)), {}),
        ("but needs", operands_of("RNN"), {}),
        ("but needs", operands_of("GRU"), {"direction": "bidirectional"}),
        ("but needs", operands_of("GRU"), {"hidden_size": 4}),
        ("is unknown", operands_of("GRU"), {"direction": "up"}),
        ("is unknown", operands_of("GRU"), {"activations": ["Gelu", "Tanh"]}),
        ("needs 2 activations", operands_of("GRU"), {"activations": ["Tanh"]}),
        ("clip", operands_of("GRU"), {"clip": -1.0}),
    ],
)
def test_bad_operands_are_refused(message, operands, attributes):
    refused(message, "GRU", *operands, **attributes)
