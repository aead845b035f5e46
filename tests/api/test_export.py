"""`Model.to_onnx` and `graphkiln optimize`, judged by onnx's checker and by ONNX Runtime."""

import json
import os

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import assert_close, normal, parse, reference

import graphkiln
from graphkiln.export import standard


def exported(model, *feeds):
    result = graphkiln.load(model).to_onnx()
    onnx.checker.check_model(result, full_check=True)
    for values in feeds:
        assert_close(reference(result, values), reference(model, values))
    return result


def types(model):
    return [node.op_type for node in model.graph.node]


def layer():
    model = parse(
        """net (float[batch, 32] x) => (float[batch, 16] y) {
            same = Identity(x) [dense] h = Gemm <transB = 1> (same, w, b) [act] y = Relu(h)
        }""",
        w=normal(16, 32),
        b=normal(16),
    )
    model.doc_string, model.producer_name, model.model_version = "About", "maker", 7
    model.metadata_props.add(key="größe", value="1")
    return model


def test_names_metadata_and_free_sizes_are_kept():
    source = layer()
    result = exported(source, {"x": normal(3, 32)})
    assert [(n.op_type, n.name) for n in result.graph.node] == [("Gemm", "dense"), ("Relu", "act")]
    assert result.graph.node[0].output == ["h"]
    assert (result.graph.input, result.graph.output) == (source.graph.input, source.graph.output)
    assert (result.doc_string, result.producer_name, result.model_version) == ("About", "maker", 7)
    assert (result.graph.name, result.metadata_props) == ("net", source.metadata_props)
    assert [(o.domain, o.version) for o in result.opset_import] == [("", 18)]


def test_old_opsets_are_restated():
    text = """g (float[2, 3, 4] x) => (float[2, 1, 4] y) {
        c = Clip <min = -0.5> (x) s = Softmax <axis = 1> (c) y = ReduceSum <axes = [1]> (s)
    }"""
    exported(parse(text, opset=9), {"x": normal(2, 3, 4)})


def test_tables_of_strings_stay_apart(tmp_path):
    tables = {name: np.array([f"{name}{i}" for i in range(200)], object) for name in "abcdef"}
    nodes = " ".join(f"{name}_ = Gather({name}, i)" for name in tables)
    source = parse(f"g (int64[1] i) => ({'_, '.join(tables)}_) {{ {nodes} }}", **tables)
    model = graphkiln.load(source)
    model.save(tmp_path / "m.kiln")
    for copy in (model.to_onnx(), tmp_path / "m.kiln"):
        results = graphkiln.load(copy).run({"i": [7]})
        assert [x.item() for x in results.values()] == [f"{name}7" for name in tables]


def test_a_type_that_no_opset_allows_costs_no_attribute():
    text = """g (float[2, 2] x) => (y) {
        y = QuantizeLinear <axis = 1, output_dtype = 3> (x, s) }"""
    copy = graphkiln.load(parse(text, 21, s=np.float64(0.5))).to_onnx()
    y = graphkiln.load(copy).run({"x": np.float32([[-1, 1], [-2, 2]])})["y"]
    assert y.tolist() == [[-2, 2], [-4, 4]]


def test_the_opset_is_raised_only_as_needed():
    text = "g (float[N] x) => (float[N] y) { y = com.microsoft.Gelu(x) }"
    assert exported(parse(text), {"x": normal(5)}).opset_import[0].version == 20


def test_outputs_that_are_inputs_constants_or_each_other():
    model = parse(
        """g (float[2] x, float[2] d)
            => (float[2] x, float[2] a, float[2] b, float[2] c, float[2] e) {
            a = Add(x, d) b = Add(x, d) c = Neg(w) e = Identity(x)
        }""",
        w=normal(2),
        d=normal(2, seed=1),
    )
    exported(model, {"x": normal(2)}, {"x": normal(2), "d": normal(2, seed=2)})


def test_bodies_capture_by_name_and_share_weights():
    model = parse(
        """g (int64 n, float[N, 32] x) => (float[N, 32] y, float[M, N, 32] all) {
            y, all = Loop(n, "", x) <body = b (int64 i, bool go, float[N, 32] h)
            => (go2, next, old) {
                go2 = Identity(go) old = Identity(h) first = Equal(i, zero)
                next = If(first) <
                    then_branch = t () => (p) { p = MatMul(h, w) },
                    else_branch = e () => (q) { m = MatMul(x, w) q = Add(m, h) }>
            }>
        }""",
        w=normal(32, 32),
        zero=np.int64(0),
    )
    for value in model.graph.node[0].attribute[0].g.output:
        value.type.tensor_type.elem_type = 9 if value.name == "go2" else 1
    result = exported(model, {"n": np.array(3), "x": normal(2, 32)})
    assert result.ByteSize() < 2 * 32 * 32 * 4


def test_a_branch_that_cannot_run_still_fails_only_when_taken():
    model = parse(
        """g (bool c, float[2] x) => (float[2] y) {
            y = If(c) <then_branch = t () => (float[2] p) { p = Neg(x) },
                       else_branch = e () => (float[2] q) { q = Add(x, w) }>
        }""",
        w=normal(3),
    )
    result, x = exported(model), normal(2)
    assert_close(reference(result, {"c": np.array(True), "x": x}), [-x])
    with pytest.raises(Exception, match="failure"):
        reference(result, {"c": np.array(False), "x": x})


def test_it_does_not_need_the_files_any_more(tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    model = graphkiln.load(tmp_path / "m.onnx")
    for path in list(tmp_path.iterdir()):
        path.unlink()
    assert model.to_onnx() == graphkiln.load(layer()).to_onnx()


def test_large_weights_go_to_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(standard, "LARGEST_INLINE_WEIGHTS", 1000)
    path, feeds = tmp_path / "ö ut.onnx", {"x": normal(3, 32)}
    graphkiln.load(layer()).to_onnx(path)
    assert sorted(os.listdir(tmp_path)) == ["ö ut.onnx", "ö ut.onnx.data"]
    assert path.stat().st_size < 1000
    onnx.checker.check_model(path)
    assert_close(onnxruntime.InferenceSession(path).run(None, feeds), reference(layer(), feeds))


def test_the_command_shows_before_and_after(command):
    onnx.save(layer(), "m.onnx")
    report = json.loads(
        command("optimize", "m.onnx", "-o", "kept.onnx", "--disable", "identity", "--json").out
    )
    assert report["before"] == report["after"]
    outcome = command("optimize", "m.onnx", "-o", "m.onnx")
    rows = [line.split() for line in outcome.out.splitlines()]
    assert ["Identity", "1", "0", "-1"] in rows
    assert ["all", "nodes", "3", "2", "-1"] in rows
    assert types(onnx.load("m.onnx")) == ["Gemm", "Relu"]


def test_the_command_leaves_nothing_where_it_cannot_write(command):
    onnx.save(layer(), "m.onnx")
    outcome = command("optimize", "m.onnx", "-o", "missing/out.onnx")
    assert (outcome.status, os.listdir()) == (1, ["m.onnx"])
    assert 'cannot write "missing/out.onnx"' in outcome.err


@pytest.mark.parametrize(
    ("opset", "text"),
    [
        (13, "g (float[4, 2] x) => (float[2, 2] a, float[2, 2] b) { a, b = Split(x) }"),
        (19, "g (float[1, 4, 2] x) => (float[1, 4, 2] y) { y = DFT <axis = 1> (x) }"),
        (18, "g (float[4, 2] x) => (optional(float[4, 2]) y) { n = Neg(x) y = Optional(n) }"),
    ],
)
def test_what_the_core_leaves_unsaid_is_spelt_out(opset, text):
    model = parse(text, opset)
    shape = (dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim)
    exported(model, {"x": normal(*shape)})
