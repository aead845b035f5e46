"""What the specification rules out, but ONNX Runtime runs with a plain meaning."""

import numpy as np
import onnx
import pytest
from harness import assert_close, check, fix_shapes, normal, parse, single

import graphkiln


def check_free_and_fixed(model, feeds, expected=None):
    check(model, feeds, expected)
    check(fix_shapes(model, feeds), feeds, expected)


@pytest.mark.parametrize(
    "shapes",
    [
        [(0, 0, 4), (1, 2, 4)],
        [(1, 2, 4), (0, 0, 0)],
        [(3, 0, 1), (2, 1, 4), (5, 0, 7), (2, 3, 4)],
        [(3, 0, 4), (1, 0, 5)],
    ],
)
def test_concat_passes_over_operands_of_no_length(shapes):
    parts = [normal(*shape) for shape in shapes]
    expected = np.concatenate([x for x in parts if x.shape[1]] or parts[:1], 1)
    model, feeds = single("Concat", *parts, axis=1)
    model.graph.node.add(op_type="Shape", input=["y0"], output=["shape"])
    model.graph.output.add(name="shape")
    check_free_and_fixed(model, feeds, [expected, np.int64(expected.shape)])


def test_concat_does_not_make_up_elements():
    model, feeds = single("Concat", normal(0, 3), normal(2, 2), axis=1)
    with pytest.raises(graphkiln.InputError, match="cannot join"):
        graphkiln.load(model).run(feeds)


def test_concat_holds_to_a_size_that_it_promised():
    model = parse(
        "g (float[8, p] a, float[h, n] b) => (y) { c = Concat<axis = 1>(a, b) y = Shape(c) }"
    )
    with pytest.raises(graphkiln.InputError, match="cannot join"):
        graphkiln.load(model, optimize=False).run({"a": normal(8, 0), "b": normal(3, 2)})


def test_an_empty_cache_may_change_its_batch():
    model = parse(
        "g (float[b, p, 4] past, float[c, n, 4] x) => (present) {"
        "present = Concat<axis = 1>(past, x) }"
    )
    session = graphkiln.load(model).session({"present": "past"})
    session.run({"past": normal(1, 0, 4), "x": normal(1, 0, 4)})
    steps = [normal(64, 2, 4, seed=seed) for seed in range(3)]
    for x in steps:
        session.run({"x": x})
    assert_close(session.state["past"], np.concatenate(steps, 1))


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_one_element_stands_for_a_scalar_input(shape):
    model = parse("g (float x) => (y, shape) { y = Neg(x) shape = Shape(x) }")
    check(model, {"x": np.full(shape, 2, np.float32)}, [np.array(-2, "f"), np.int64([])])
    with pytest.raises(graphkiln.InputError, match=r"has shape \(2,\)"):
        graphkiln.load(model).run({"x": normal(2)})


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("channels", [1, 19])
@pytest.mark.parametrize(
    ("sizes", "kernel", "stride"), [((1,), 2, 2), ((6, 6), 7, 7), ((2, 9), 4, 3), ((1, 4), 2, 1)]
)
def test_a_pool_may_be_larger_than_its_input(pool, channels, sizes, kernel, stride):
    window = {"kernel_shape": [kernel] * len(sizes), "strides": [stride] * len(sizes)}
    check_free_and_fixed(*single(pool, normal(2, channels, *sizes), opset=19, **window))


def test_what_lies_beyond_the_padding_is_not_averaged():
    window = {"kernel_shape": [4], "strides": [2], "pads": [1, 1], "count_include_pad": 1}
    check(*single("AveragePool", np.float32([[[6]]]), opset=19, **window), [np.float32([[[2]]])])


def test_a_convolution_must_fit():
    model, feeds = single("Conv", normal(1, 1, 1), normal(1, 1, 2), strides=[2], constant=[1])
    with pytest.raises(graphkiln.InputError, match="does not fit"):
        graphkiln.load(model).run(feeds)


@pytest.mark.parametrize("mask", [[3, 2, 0, 3, 5, 0, 3, 5], [3, 2, 0, 1], [3, 2], [[1], [0]]])
def test_attention_masks_of_lengths_and_placeholders(mask):
    inputs = normal(2, 4, 8), normal(8, 24), normal(24), np.int32(mask)
    check_free_and_fixed(*single("com.microsoft.Attention", *inputs, num_heads=2))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"),
    [
        ("Gemm", [normal(3), normal(3, 4)], {}, normal(3)[None] @ normal(3, 4)),
        ("Gemm", [normal(3), normal(1, 4)], {"transA": 1}, normal(3)[:, None] @ normal(1, 4)),
        ("ReduceSum", [normal(), np.int64([-1])], {}, normal()),
        ("ArgMin", [normal(0, 0)], {"axis": 1, "keepdims": 0}, np.int64([])),
        ("Squeeze", [normal(1, 3), np.int64([0, -2])], {}, normal(1, 3)[0]),
        ("Compress", [normal(3), np.bool_([[0, 1, 1]])], {}, normal(3)[1:]),
        (
            "Pad",
            [normal(2, 3), np.int64([[0, 1, 0, 0]])],
            {},
            np.pad(normal(2, 3), [(0, 0), (1, 0)]),
        ),
    ],
)
def test_operands_of_another_shape(op, inputs, attributes, expected):
    model, feeds = single(op, *inputs, **attributes)
    check_free_and_fixed(model, feeds, [expected])
    model.graph.input[0].type.tensor_type.ClearField("shape")
    check(model, feeds, [expected])


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("Pad", [normal(2), np.int64([[1, 1]])]),
        ("Pad", [normal(2, 3), np.int64([[0, 1], [2, 3]])]),
        ("Pad", [normal(2), np.int64([1, 1]), normal(2, 2)]),
        ("Clip", [normal(2), normal(0, 0)]),
    ],
)
def test_a_matrix_does_not_stand_for_a_list(op, inputs):
    model, feeds = single(op, *inputs)
    with pytest.raises(graphkiln.InputError, match="shape"):
        graphkiln.load(model).run(feeds)


def test_an_input_may_be_listed_twice_alike():
    model, feeds = single("Neg", normal(2))
    model.graph.input.append(model.graph.input[0])
    check(model, feeds, [-normal(2)])
    model.graph.input[1].type.tensor_type.elem_type = onnx.TensorProto.INT64
    with pytest.raises(graphkiln.ModelError, match="two inputs are named"):
        graphkiln.load(model)


def test_the_standard_domain_is_the_newest_if_it_is_not_imported():
    model, feeds = single("Softmax", normal(2, 3, 4))
    del model.opset_import[0]
    check(model, feeds)


def test_a_model_and_its_data_may_be_links_into_one_other_folder(tmp_path):
    links, store, third = (tmp_path / name for name in ("links", "store", "store2"))
    for folder in (links, store, third):
        folder.mkdir()
    model = parse("g () => (y) { y = Neg(w) }", w=normal(400))
    onnx.save(model, store / "m.onnx", save_as_external_data=True, location="data")
    for name in ("m.onnx", "data"):
        (links / name).symlink_to(store / name)
    assert_close(graphkiln.load(links / "m.onnx").run({})["y"], -normal(400))

    (store / "data").symlink_to((store / "data").rename(third / "data"))
    with pytest.raises(graphkiln.ModelError, match="leads outside"):
        graphkiln.load(links / "m.onnx")
