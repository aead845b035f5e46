"""Where a tuned kernel must stand back, and the limits that it must heed."""

import numpy as np
import pytest
from harness import check, codes, fix_shapes, normal, parse, single

import graphkiln
from graphkiln import custom


def run(model, feeds, **options):
    return list(graphkiln.load(model, **options).run(feeds).values())


def check_against_portable(model, feeds):
    return check(model, feeds, run(model, feeds, optimize=False))


def test_a_slope_cannot_widen_its_input():
    model, feeds = single("PRelu", normal(2, 3), normal(3), constant=[1])
    check(model, feeds)
    assert check(fix_shapes(model, feeds), feeds) == ["graphkiln.Elementwise"]
    with pytest.raises(graphkiln.InputError, match="the slope has shape"):
        run(model, {"x0": normal(2, 1)})


def test_a_transposed_conv_cannot_crop_more_than_it_has():
    operands = normal(1, 2, 4), normal(2, 2, 3)
    model, feeds = single("ConvTranspose", *operands, constant=[1], strides=[2], pads=[2, 2])
    check(model, feeds)
    assert "ConvTranspose" not in check(fix_shapes(model, feeds), feeds)
    with pytest.raises(graphkiln.InputError, match="would have shape"):
        run(model, {"x0": normal(1, 2, 1)})


@pytest.mark.parametrize(
    ("op_type", "x", "w"),
    [
        ("Conv", normal(2, 2, 6), normal(3, 2, 3)),
        ("ConvInteger", codes(np.uint8, 2, 2, 6), codes(np.int8, 3, 2, 3)),
    ],
)
def test_no_window_of_a_convolution_passes_the_padding(op_type, x, w):
    with pytest.raises(graphkiln.ModelError, match='no attribute "ceil_mode"'):
        run(*single(op_type, x, w, constant=[1], strides=[2], ceil_mode=1))


@pytest.mark.parametrize("count", [1, 4])
def test_narrow_groups_take_zero_points_of_a_free_size(count):
    operands = codes(np.uint8, 1, 4, 6), codes(np.int8, 4, 2, 3), None, codes(np.int8, count)
    check_against_portable(*single("ConvInteger", *operands, constant=[1], group=2))


def test_a_program_is_not_taken_from_a_model():
    operands = normal(2, 1, 3), normal(1, 4, 3), normal(1, 4, 4)
    model, feeds = single("RNN", *operands, constant=[1, 2], program=[0, 2**30, 1, 2])
    with pytest.raises(graphkiln.ModelError, match='no attribute "program"'):
        run(model, feeds)


def test_an_activation_with_a_users_kernel_is_not_taken_into_levels():
    model = parse(
        """g (uint8[3, 4] x) => (y) {
            s = MatMulInteger(x, w)  c = Cast<to = 1>(s)  r = Relu(c)  y = QuantizeLinear(r, one)
        }""",
        w=codes(np.int8, 4, 4),
        one=np.float32(1),
    )
    op = custom.define("onnx::Relu(Tensor x) -> Tensor")
    try:
        op.kernel(lambda out: out.fill(7))
        check(model, {"x": codes(np.uint8, 3, 4)}, [np.full((3, 4), 7, np.uint8)])
    finally:
        op.remove()


def repeated_sum(size):
    """Adds the first element of `x` a thousand times into each of `size` others."""
    model = parse(
        f"""g (float[4] x) => (y) {{
            y = ai.graphkiln.AffineSum <extents = [{size}, 1000], sizes = [{size}],
                writes = [1, 0, 0], reads = [0, 0, 0]> (x)
        }}"""
    )
    model.opset_import.add(domain="ai.graphkiln", version=1)
    return model, {"x": normal(4)}


def long_recurrence():
    """Its last step takes seconds, and those before it almost nothing."""
    size = 1500
    operands = normal(2000, 1, 1), normal(2, size, 1), np.full((2, size, size), 1e-4, np.float32)
    return single("RNN", *operands, constant=[1, 2], direction="bidirectional")


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (long_recurrence, {"threads": 2}),
        (lambda: repeated_sum(2**22), {}),
        (lambda: repeated_sum(2**22), {"optimize": False}),
    ],
)
def test_a_timeout_stops_one_long_step(build, options):
    model, feeds = build()
    loaded = graphkiln.load(model, **options)
    with pytest.raises(graphkiln.ResourceError, match="timeout"):
        loaded.run(feeds, timeout=0.1)


@pytest.mark.parametrize(
    "case",
    [
        repeated_sum(2**8),
        single("MaxPool", normal(1, 1, 1), kernel_shape=[2**16], pads=[2**16 - 1] * 2),
    ],
)
def test_tables_count_towards_the_memory_limit(case):
    assert run(*case, memory_limit=2**25)[0].nbytes <= 2**18
    with pytest.raises(graphkiln.ResourceError, match="memory_limit"):
        run(*case, memory_limit=2**20)
