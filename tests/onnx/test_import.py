import contextlib

import numpy as np
import onnx
import pytest
from harness import check, normal, parse, reference, single
from onnx import TensorProto, helper, numpy_helper

import graphkiln

ELEMENT_TYPES = [name for name, code in TensorProto.DataType.items() if code]


def layers():
    return parse(
        """g (float[n, 4] x, bool c) => (y) {
            h = MatMul(x, w)
            r = Relu(h)
            t = Transpose<perm = [1, 0]>(r)
            y = If<then_branch = a () => (p) { p = Concat<axis = 0>(t, t) },
                   else_branch = b () => (q) { q = Neg(h) }>(c)
        }""",
        w=normal(4, 3),
    )


FEEDS = {"x": normal(2, 4), "c": np.array(True)}


def test_a_file_cut_at_any_length_is_refused():
    model = layers()
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(graphkiln.ModelError):
            graphkiln.load(data[:length])


def test_a_damaged_byte_is_at_worst_an_error():
    data = layers().SerializeToString()
    survivors = 0
    for position in range(len(data)):
        for flip in (0x01, 0x08, 0x80):
            damaged = bytearray(data)
            damaged[position] ^= flip
            with contextlib.suppress(graphkiln.Error):
                graphkiln.load(damaged).run(FEEDS)
                survivors += 1
    assert 0 < survivors < 3 * len(data)


def test_nodes_may_come_in_any_order():
    model, expected = layers(), list(graphkiln.load(layers()).run(FEEDS).values())
    for seed in range(5):
        nodes = list(layers().graph.node)
        np.random.default_rng(seed).shuffle(nodes)
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        check(model, FEEDS, expected)


def test_a_long_chain_needs_no_deep_stack():
    model = parse("g (float[2] v0) => (v30000) {}")
    chain = (helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(30_000)))
    model.graph.node.extend(chain)
    check(model, {"v0": normal(2)}, [normal(2)])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, z) z = Neg(y)", "cycle"),
        ("y = Neg(y)", "cycle"),
        ("y = If<then_branch = t () => (y) {}, else_branch = e () => (x) {}>(x)", "cycle"),
        ("y = Neg(x) y = Abs(x)", "already defined"),
        ("y = Neg(z)", 'nothing produces its input "z"'),
        ("z = Neg(x)", 'nothing produces the output "y"'),
        ("y = Neg(x, x)", 'Neg "y": it has 2 inputs'),
    ],
)
def test_broken_graphs(nodes, message):
    with pytest.raises(graphkiln.ModelError, match=message):
        graphkiln.load(parse(f"g (float[2] x) => (y) {{ {nodes} }}"))


def test_all_unsupported_nodes_are_listed_together():
    model = parse(
        """g (float[2] x, bool c) => (y, z) {
            a = acme.First(x)
            b = Neg(a)
            y = If<then_branch = t () => (p) { p = Second(b) }, else_branch = e () => (b) {}>(c)
            image = ImageDecoder(x)
            z = ai.onnx.preview.training.Adam(image)
        }"""
    )
    with pytest.raises(graphkiln.UnsupportedError) as caught:
        graphkiln.load(model)
    summary, *lines = str(caught.value).splitlines()
    assert summary == "4 of 6 nodes cannot run:"
    kinds = ["acme.First", "Second", "ImageDecoder", "ai.onnx.preview.training.Adam"]
    assert [line.split()[0] for line in lines] == kinds
    assert "decode images before" in lines[2]
    assert "only runs inference" in lines[3]


def test_newer_version_numbers_are_no_obstacle_and_the_proto_is_left_alone():
    model = parse("g (float[2] x) => (y) { y = Add(x, w) }", opset=99, w=normal(2))
    model.ir_version = 99
    before = model.SerializeToString()
    check(model, {"x": normal(2)}, [2 * normal(2)])
    assert model.SerializeToString() == before


def test_an_initializer_listed_as_an_input_is_a_default():
    model = parse("g (float[2] x, float[n] w) => (y) { y = Mul(x, w) }", w=normal(2))
    x = normal(2, seed=1)
    check(model, {"x": x}, [x * normal(2)])
    check(model, {"x": x, "w": normal(1)}, [x * normal(1)])
    assert graphkiln.load(model).inputs["w"].optional
    model.ir_version = 3
    assert list(graphkiln.load(model).inputs) == ["x"]


def test_an_old_body_lists_its_constants_as_inputs():
    model = parse(
        """g (float[2] x, bool c) => (float[2] y) {
            y = If<then_branch = a (float[2] w = {1, 2}) => (float[2] p) { p = Add(x, w) },
                   else_branch = b () => (float[2] q) { q = Neg(x) }>(c)
        }""",
        opset=8,
    )
    model.ir_version = 3
    check(model, {"x": normal(2), "c": np.array(True)})


def test_an_old_batch_norm_with_vectors_works_on_channels():
    operands = [normal(1, 3, 2, 3), *(normal(3, seed=i) ** 2 for i in range(4))]
    expected = reference(*single("BatchNormalization", *operands, opset=7))
    model, feeds = single("BatchNormalization", *operands, spatial=0, opset=7)
    check(model, feeds, expected)
    model.graph.input[1].type.tensor_type.ClearField("shape")
    check(model, feeds, expected)


@pytest.mark.parametrize(
    ("name", "field"), [("FLOAT", "int32_data"), ("INT32", "float_data"), ("INT64", "double_data")]
)
def test_numbers_in_another_types_field_are_refused(name, field):
    model = parse("g () => (w) {}")
    model.graph.initializer.add(name="w", data_type=getattr(TensorProto, name), **{field: [1]})
    with pytest.raises(graphkiln.ModelError, match="does not hold"):
        graphkiln.load(model)


def sparse_model(indices):
    model = parse("g () => (y) { y = Identity(w) }")
    values = numpy_helper.from_array(np.array([5, 7], np.float32), "w")
    positions = numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, positions, [2, 3]))
    return model


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    check(sparse_model(indices), {}, [np.array([[0, 5, 0], [0, 0, 7]], np.float32)])


@pytest.mark.parametrize("indices", [[1, 6], [-1, 0], [[0, 3], [1, 2]], [1]])
def test_sparse_indices_are_checked(indices):
    with pytest.raises(graphkiln.ModelError, match="bad indices"):
        graphkiln.load(sparse_model(indices))


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(layers(), path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def test_external_data(external):
    np.testing.assert_equal(
        graphkiln.load(external).run(FEEDS), graphkiln.load(layers()).run(FEEDS)
    )
    with pytest.raises(graphkiln.ModelError, match="by its path"):
        graphkiln.load(external.read_bytes())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "missing", "missing"),
        ("location", "../model/data", "outside the model's folder"),
        ("offset", "8", "truncated"),
        ("offset", "-1", "not a size"),
        ("length", "44", "does not fit"),
    ],
)
def test_bad_external_data(external, key, value, message):
    model = onnx.load(external, load_external_data=False)
    next(e for e in model.graph.initializer[0].external_data if e.key == key).value = value
    external.write_bytes(model.SerializeToString())
    with pytest.raises(graphkiln.ModelError, match=message):
        graphkiln.load(external)


def test_a_link_too_deep_to_resolve_is_not_followed(external):
    place = external.parent
    for _ in range(18):
        (place / ("d" * 250)).mkdir()
        (place / "s").symlink_to("d" * 250)
        place /= "s"
    (place / "data").symlink_to((external.parent / "data").rename(external.parents[1] / "data"))
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data.add(key="location", value="s/" * 18 + "data")
    external.write_bytes(model.SerializeToString())
    with pytest.raises(graphkiln.ModelError, match="leads outside"):
        graphkiln.load(external)


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 3)])
@pytest.mark.parametrize("name", ELEMENT_TYPES)
def test_every_type_comes_back_as_it_went_in(name, shape):
    code = TensorProto.DataType.Value(name)
    dtype = helper.tensor_dtype_to_np_dtype(code)
    values = ["é", "", "a\0b"] if name == "STRING" else np.array([1, 2, -1, 4]).astype(dtype)
    x = np.resize(np.array(values, dtype), shape)
    model = parse("g () => (fed, raw, listed) { fed = Transpose(x) }", raw=x)
    model.graph.input.append(helper.make_tensor_value_info("x", code, shape))
    model.graph.initializer.append(helper.make_tensor("listed", code, shape, x.flatten()))
    results = graphkiln.load(model).run({"x": x.T.copy().T})
    for actual, expected in zip(results.values(), [x.T, x, x], strict=True):
        assert (actual.dtype, actual.shape) == (dtype, expected.shape)
        assert repr(actual.tolist()) == repr(expected.tolist())
