"""Awkward and wrong arguments to `load` and `run`, and results that NumPy cannot hold."""

import pickle

import numpy as np
import onnx.parser
import pytest

import graphkiln
from graphkiln import backend, custom, distributed, rewriting, search
from graphkiln.compat import onnxruntime as ort


def load(text, **options):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    return graphkiln.load(onnx.parser.parse_model(f"{header} {text}"), **options)


@pytest.mark.parametrize(
    "x",
    [
        np.arange(-3, 3, dtype=np.float32).reshape(2, 3).T,
        np.arange(-3, 3, dtype=">f4").reshape(3, 2),
        np.broadcast_to(np.float32([-1, 1]), (4, 2)),
    ],
)
def test_arrays_in_any_layout(x):
    model = load("g (float[n, 2] x) => (y) { y = Relu(x) }", threads=np.int64(2))
    np.testing.assert_array_equal(model.run({"x": x})["y"], np.maximum(x, 0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.run({"x": 1}, outputs=0), 'no output "0"'),
        (lambda m: m.save(None), "None is not a path"),
        (lambda m: m.to_onnx("a\0b"), "is not a path"),
        (lambda m: graphkiln.load(b"", passes=None), "must be a function"),
        (lambda m: graphkiln.load(b"", memory_limit=float("nan")), "must be a number of bytes"),
        (lambda m: graphkiln.load("\ud800"), "is not a path"),
        (lambda m: m.run({"x": 1}, outputs=np.array(0)), 'no output "0"'),
        (lambda m: graphkiln.load(b"", rules=rewriting.rule(3)(print)), "that are strings"),
        (lambda m: graphkiln.load(b"", rules=rewriting.rule("Neg(x)")(3)), "must be a function"),
        (lambda m: search.search("m.onnx", {}), "a model from graphkiln.load"),
        (lambda m: search.tune(m, {}, progress=True), "progress must be"),
        (lambda m: distributed.shard(b"", None, 2), "None is not a path"),
        (lambda m: distributed.shard(b"", "set", True), "ranks must be"),
        (lambda m: backend.prepare("m.onnx"), "takes a ModelProto"),
        (lambda m: custom.load_library("\udcff.so"), r"xff\.so: cannot open"),
        (lambda m: ort.InferenceSession(b"", providers=3), "a provider is a name"),
        (lambda m: ort.InferenceSession(b"", providers=[("a", {}, 1)]), "a provider is a name"),
        (lambda m: ort.InferenceSession(b"", providers=[("a", 1)]), "options must be a dict"),
        (lambda m: ort.InferenceSession(b"", None, ["a"], 1), "options must be a dict"),
        (lambda m: ort.InferenceSession(None), "not NoneType"),
        (lambda m: ort.InferenceSession(b"", ["CPUExecutionProvider"]), "must be SessionOptions"),
        (lambda m: ort.InferenceSession(m.to_onnx()).run(None, [1]), "must be a dict"),
        (lambda m: ort.InferenceSession(m.to_onnx()).run("out", {"x": 1}), 'no output "out"'),
    ],
)
def test_an_argument_of_the_wrong_kind(call, message):
    with pytest.raises(graphkiln.InputError, match=message):
        call(load("g (float x) => (y) { y = Relu(x) }"))


def test_a_session_does_not_pickle():
    session = load("g (float x) => (y) { y = Relu(x) }").session({"y": "x"})
    with pytest.raises(graphkiln.UnsupportedError, match="cannot be pickled"):
        pickle.dumps(session)


def test_an_empty_result_too_wide_for_numpy():
    model = load(f"g () => (y) <float[0, {2**62}] y = {{}}> {{}}")
    with pytest.raises(graphkiln.ResourceError, match="NumPy cannot hold"):
        model.run({})
