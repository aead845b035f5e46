"""Resizing, sampling and the operators of object detectors."""

import numpy as np
import pytest
from expectations import result
from harness import check, codes, normal, reference, single
from onnx.reference import ReferenceEvaluator
from spatial import floats, ints, refused

MAPPINGS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
METHODS = [
    *({"nearest_mode": m} for m in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "linear", "antialias": 1},
    {"mode": "cubic"},
    {"mode": "cubic", "antialias": 1},
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
]


def check_against_onnx(model, feeds):
    check(model, feeds, ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.parametrize("mapping", MAPPINGS)
@pytest.mark.parametrize("method", METHODS)
def test_resize_any_axes(mapping, method):
    x, roi = normal(2, 8, 16, 21), floats(0.125, -0.25, 0.75, 1.125)
    options = {"coordinate_transformation_mode": mapping, "opset": 19, **method}
    # These scales avoid whole coordinates, which onnx's reference can round both ways at once.
    check_against_onnx(*single("Resize", x, roi, floats(1.75, 13 / 32), axes=[2, 3], **options))
    check_against_onnx(*single("Resize", x, roi, None, ints(32, 1), axes=[2, 1], **options))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("shape", [(1, 1, 200, 210), (2, 30, 20, 30)])
@pytest.mark.parametrize("scale", [0.5, 0.6, 0.7, 1, 2])
def test_resize_agrees_with_onnx_runtime_on_inexact_scales(mode, shape, scale):
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    scales = floats(1, 1, scale, scale)
    model, feeds = single(
        "Resize", normal(*shape), None, scales, mode=mode, constant=[2], **options
    )
    # ONNX Runtime finds coordinates in float32, which near 300 are 3e-5 apart.
    check(model, feeds, tolerance=1e-4)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("constant", [(), (1,)])
def test_older_opsets(mode, constant):
    x, options = normal(1, 2, 5, 6), {"mode": mode, "constant": constant}
    check(*single("Upsample", x, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7))
    check(*single("Upsample", x, floats(1, 1, 2.5, 3), opset=9, **options))
    for scales in [(2, 1.5), (0.6, 0.6), (0.6, 2.5)]:
        check(*single("Resize", x, floats(1, 1, *scales), opset=10, **options))
    options["coordinate_transformation_mode"] = "tf_half_pixel_for_nn"
    options["constant"] = (*constant, 2, 3)
    check(*single("Resize", x, floats(), floats(), ints(1, 2, 7, 4), opset=11, **options))


def test_resize_rounds_and_saturates_integers():
    x = np.array([0, 0, 255, 255], np.uint8)
    check_against_onnx(*single("Resize", x, None, floats(3), mode="cubic"))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resized_bytes_are_the_nearest_to_the_real_result(dtype, mode):
    x, limits = codes(dtype, 2, 19, 23), np.iinfo(dtype)
    operands = None, None, ints(2, 13, 50)
    real = result("Resize", x.astype(np.float64), *operands, mode=mode)
    actual = result("Resize", x, *operands, mode=mode)
    assert actual.dtype == dtype
    assert np.abs(actual - real.clip(limits.min, limits.max)).max() < 0.501


@pytest.mark.parametrize("channels", [4, 7, 10])
def test_grid_sample_of_many_channels(channels):
    check(*single("GridSample", normal(2, channels, 5, 6), normal(2, 17, 19, 2), opset=20))


def test_nearest_neighbours_are_copies():
    for x in (ints(2**60 + 1, 3), np.array(["a", "b"], object)):
        check(*single("Resize", x, None, floats(2)), [x.repeat(2)])


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding_mode, align_corners):
    options = {"padding_mode": padding_mode, "align_corners": align_corners}
    flat = normal(2, 3, 5, 6), normal(2, 17, 19, 2)
    check(*single("GridSample", *flat, mode=mode, opset=20, **options))
    old_mode = mode if mode == "nearest" else f"bi{mode}"
    check(*single("GridSample", *flat, mode=old_mode, opset=16, **options))
    if mode != "cubic":
        solid = normal(1, 2, 3, 4, 5), normal(1, 2, 3, 4, 3)
        check(*single("GridSample", *solid, mode=mode, opset=20, **options))


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_infinite_grid_points_lie_outside(mode):
    grid = floats([[np.inf], [-np.inf], [1e30]])
    model, feeds = single("GridSample", normal(1, 1, 3), grid, mode=mode, opset=20)
    check(model, feeds, [floats([[0, 0, 0]])])


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [(2, 1, 3, 4), (2, 1, 2, 3, 4)])
def test_affine_grid(align_corners, size):
    theta = normal(2, len(size) - 2, len(size) - 1)
    check(*single("AffineGrid", theta, size, align_corners=align_corners, opset=20))


REGIONS = floats([0, 0, 19, 15], [3.3, 2.1, 3.9, 9], [-9, -5, 6, 30], [50, 50, 60, 60])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("mapping", ["half_pixel", "output_half_pixel"])
def test_roi_align(mode, sampling_ratio, mapping):
    operands = normal(2, 3, 8, 10), REGIONS, ints(1, 0, 1, 0)
    options = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    options |= {"mode": mode, "sampling_ratio": sampling_ratio}
    model, feeds = single("RoiAlign", *operands, coordinate_transformation_mode=mapping, **options)
    expected = ReferenceEvaluator(model).run(None, feeds)
    check(model, feeds, expected)
    if mapping == "output_half_pixel":
        check(*single("RoiAlign", *operands, opset=10, **options), expected)


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_a_point_with_a_nan_samples_nan(mode, padding_mode):
    x, grid = normal(2, 3, 4, 4), normal(2, 1, 3, 2)
    grid[1, 0, 2] = 50  # outside on both axes
    model, feeds = single("GridSample", x, grid, opset=20, mode=mode, padding_mode=padding_mode)
    (expected,) = reference(model, feeds)
    grid[0, 0, 1, 0] = grid[1, 0, 2, 1] = expected[0, :, 0, 1] = expected[1, :, 0, 2] = np.nan
    check(model, feeds | {"x1": grid}, [expected])


@pytest.mark.parametrize("point", [(np.nan, 0, 1), (9, np.nan, 1), (9, 9, np.nan)])
def test_a_nan_in_an_offset_or_mask_reaches_its_output(point):
    x, w, both = normal(1, 1, 1, 2), floats([[[1]]]), floats(point, (0, 0, 1)).T[None, :, None]
    model, feeds = single("DeformConv", x, w, both[:, :2], None, both[:, 2:], opset=19)
    check(model, feeds, [x * floats(np.nan, 1)])


@pytest.mark.parametrize("place", range(4))
def test_a_nan_is_the_maximum_of_its_region(place):
    x, nan = normal(1, 1, 2, 2), floats([[[np.nan]]])
    x.flat[place] = np.nan
    check(*single("MaxRoiPool", x, floats([0, 0, 0, 1, 1]), pooled_shape=[1, 1]), [nan])
    check(*single("RoiAlign", x, floats([0, 0, 2, 2]), ints(0), mode="max"), [nan])


def test_suppression_reaches_the_last_of_many_candidates():
    boxes, scores = abs(normal(1, 4000, 4)), normal(1, 1, 4000).round(2)
    check(*single("NonMaxSuppression", boxes, scores, ints(4000), floats(0.4)))


def test_max_roi_pool():
    regions = np.hstack([floats([1], [0], [1], [0]), REGIONS])
    options = {"pooled_shape": [2, 3], "spatial_scale": 0.5}
    check(*single("MaxRoiPool", normal(2, 3, 8, 10), regions, **options))


@pytest.mark.parametrize("center_point_box", [0, 1])
@pytest.mark.parametrize("limits", [(), (5, 0.3), (2**62, 0.1, 0.5), (9, 0.5, 99)])
def test_non_max_suppression(center_point_box, limits):
    boxes, scores = abs(normal(2, 60, 4)), normal(2, 3, 60).round(1)
    limits = [floats(x) if i else ints(x) for i, x in enumerate(limits)]
    check(*single("NonMaxSuppression", boxes, scores, *limits, center_point_box=center_point_box))


X = normal(1, 1, 2, 3)
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize"}


@pytest.mark.parametrize(
    ("message", "op_type", "inputs", "attributes"),
    [
        ("either scales or sizes", "Resize", [X], {}),
        ("either scales or sizes", "Resize", [X, None, floats(1, 1, 1, 1), X.shape], {}),
        ("but needs", "Resize", [X, None, floats(2, 2)], {}),
        ("positive", "Resize", [X, None, floats(1, 1, 1, np.nan)], {}),
        ("overflows", "Resize", [X, None, floats(1, 1, 1, np.inf)], {}),
        ("would have shape", "Resize", [X, None, None, ints(1, 1, -2, 2)], {}),
        ("empty axis", "Resize", [normal(0), None, None, ints(2)], {}),
        ("is unknown", "Resize", [X, None, None, X.shape], {"mode": "area"}),
        ("coordinates", "GridSample", [X, X], {}),
        ("empty image", "GridSample", [normal(1, 1, 0), normal(1, 1, 1)], {}),
        ("but needs", "AffineGrid", [normal(1, 2, 2), X.shape], {}),
        ("batch index 1", "RoiAlign", [X, REGIONS[:1], ints(1)], {}),
        ("out of range", "RoiAlign", [X, floats([0, 0, 1e30, 1]), ints(0)], {}),
        ("but needs", "RoiAlign", [X, REGIONS, ints(0)], {}),
        ("batch index -1", "MaxRoiPool", [X, floats([-1, 0, 0, 1, 1])], {"pooled_shape": [1, 1]}),
        ("range", "MaxRoiPool", [X, floats([0, 0, np.nan, 1, 1])], {"pooled_shape": [1, 1]}),
        ("NaN", "Resize", [X, floats(*[np.nan] * 8), None, X.shape], CROP),
        ("but needs", "NonMaxSuppression", [normal(1, 2, 4), normal(1, 1, 3)], {}),
    ],
)
def test_bad_operands_are_refused(message, op_type, inputs, attributes):
    refused(message, op_type, *inputs, opset=20, **attributes)
