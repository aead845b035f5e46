"""onnx's own cases, with the optimizer on and off."""

import re

import numpy as np
import onnx
import pytest
from conformance import model_cases, node_cases, run_case

import graphkiln.backend

# A pattern for names, what such a case must raise, and why.
EXPECTED_FAILURES = [
    (
        r"(adagrad|adam|momentum|nesterov|gradient_of)(_.*)?",
        graphkiln.UnsupportedError,
        "training is refused",
    ),
    (r"image_decoder_.*", graphkiln.UnsupportedError, "ImageDecoder is refused"),
    (
        r"dft_inverse(_opset19)?",
        AssertionError,
        "expects NumPy's rounding error of 1.9e-7, within 1e-7, where the answer is zero",
    ),
    (
        r"attention_4d_causal_fp16_expanded-as_imported",
        AssertionError,
        "the graph rounds each step to float16, and two results end two ulps from NumPy's",
    ),
    (
        r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        AssertionError,
        "counts cells beyond the padding in the divisor, which ONNX Runtime does not either",
    ),
    (
        r"logsoftmax_small_log_probability_.*_expanded(_ver18)?-as_imported",
        AssertionError,
        "the graph takes the logarithm of a sum that its type rounds to one; only fusion avoids it",
    ),
]

# These expect one particular random draw, which a run would meet only by chance.
DRAWS = [case for case in node_cases() if case.name.startswith("test_bernoulli")]


def parameters():
    drawn = {case.name for case in DRAWS}
    for case in (case for case in node_cases() + model_cases() if case.name not in drawn):
        for optimize, mode in ((False, "as_imported"), (True, "optimized")):
            name = f"{case.name.removeprefix('test_')}-{mode}"
            marks = [
                pytest.mark.xfail(raises=error, reason=reason, strict=True)
                for pattern, error, reason in EXPECTED_FAILURES
                if re.fullmatch(f"{pattern}(-{mode})?", name)
            ]
            yield pytest.param(case, optimize, id=name, marks=marks)


@pytest.mark.parametrize(("case", "optimize"), list(parameters()))
def test_case(case, optimize):
    run_case(case, optimize)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("case", DRAWS, ids=lambda case: case.name)
def test_a_draw_is_one_that_could_be_expected(case, optimize):
    """test_random.py checks the distribution."""
    ((inputs, (expected,)),) = case.data_sets
    (draw,) = graphkiln.backend.prepare(case.model, optimize=optimize).run(inputs)
    assert (draw.dtype, draw.shape) == (expected.dtype, expected.shape)
    assert np.isin(draw, [0, 1]).all()


def test_the_backend_runs_single_nodes_in_any_opset():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    np.testing.assert_array_equal(graphkiln.backend.run_node(node, [x])["y"], x + 0.5)
    np.testing.assert_array_equal(
        graphkiln.backend.run_node(node, [x], opset_version=11)[0], x + 0.25
    )
    with pytest.raises(graphkiln.UnsupportedError, match="CUDA"):
        graphkiln.backend.run_node(node, [x], "CUDA")
