"""ONNX's text forms load, and other kinds of file are named."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import parse

import graphkiln

FORMS = ["json", "textproto", "onnxtxt"]


def adding():
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=np.float32([0.1, -3]))
    model.doc_string = "Töpfer"
    return model


def text_of(form):
    return onnx.serialization.registry.get(form).serialize_proto(adding()).decode()


def assert_adds(model):
    np.testing.assert_equal(model.run({"x": [0, 1]})["y"], np.float32([0.1, -2]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_a_text_form_loads_under_any_name(tmp_path, form, encoding):
    comment = "" if form == "json" else "# {made} <by> hand (twice)\n"
    (tmp_path / "m.onnx").write_text(f"\n{comment} {text_of(form)}", encoding, newline="\r\n")
    assert_adds(graphkiln.load(tmp_path / "m.onnx"))
    assert_adds(graphkiln.load((tmp_path / "m.onnx").read_bytes()))


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_text_form_finds_its_external_data(tmp_path, form, mmap):
    path = tmp_path / "m"
    onnx.save(adding(), path, form, save_as_external_data=True, location="w", size_threshold=0)
    model = graphkiln.load(path, mmap=mmap)
    assert_adds(model)
    assert_adds(pickle.loads(pickle.dumps(model)))
    path.write_text(path.read_text().replace('"w"', '"../w"'))
    with pytest.raises(graphkiln.ModelError, match="outside the model's folder"):
        graphkiln.load(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"hidden_size": 384}', 'JSON form: .*no field named "hidden_size"'),
        ("ir_version: 9\ngraph { nod {} }", 'protobuf text form: 2:9 .*no field named "nod"'),
        ("<ir_version: 9>\ng (float x) => (float y) { y = Relu(x }", "textual syntax: .*line: 2"),
        ("ir_version: 9 doc_string: '" + "a" * 100_000, "protobuf text form: .{0,310}$"),
        ('{"graph":' * 100_000, "JSON form"),
        ("graph { node { attribute { " + "g { node { attribute { " * 10_000, "protobuf text form"),
        ("<ir_version: 9> g (" + "seq(" * 200_000, "textual syntax"),
        ("<ir_version: 9> " + "g () => () { y = If <then_branch = " * 50_000, "textual syntax"),
    ],
    ids=range(8),
)
def test_faulty_text_is_refused_with_the_place(text, message):
    with pytest.raises(graphkiln.ModelError, match=f"it is text, but not valid as .*{message}"):
        graphkiln.load(text.encode())


def test_a_word_in_a_text_form_is_not_the_mark_of_an_archive():
    assert_adds(graphkiln.load(f"{'#' * 256}mustard\n{text_of('textproto')}".encode()))


def zipped(data, name="model.onnx"):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, data)
    return file.getvalue()


def tarred(data):
    entry = tarfile.TarInfo("model.onnx")
    entry.size = len(data)
    return entry.tobuf() + data + bytes(2048)


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (gzip.compress, "gzip; unpack it"),
        (bz2.compress, "bzip2; unpack it"),
        (lzma.compress, "xz; unpack it"),
        (zipped, "zip archive; unpack it"),
        (tarred, "tar archive; unpack it"),
        (lambda data: zipped(data, "net/data.pkl"), "PyTorch file; .*torch.onnx.export"),
        (lambda data: (56).to_bytes(8, "little") + b'{"w":{}}' + data, "safetensors"),
    ],
)
def test_an_archive_is_named(pack, message):
    with pytest.raises(graphkiln.ModelError, match=message):
        graphkiln.load(pack(adding().SerializeToString()))


def test_an_ort_file_is_named(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(adding().SerializeToString(), options)
    with pytest.raises(graphkiln.ModelError, match=r"\.ort format; load the \.onnx file"):
        graphkiln.load(tmp_path / "m.ort")
