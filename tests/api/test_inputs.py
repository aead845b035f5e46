"""Inputs and paths as people really pass them."""

import array
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import normal, parse

import graphkiln

X = normal(3, 4).round(1)


def network(kind="float"):
    return parse(f"g ({kind}[n, 4] x) => (y) {{ t = Transpose(x)  y = Concat<axis = 0>(t, t) }}")


def run(value, kind="float"):
    return graphkiln.load(network(kind)).run({"x": value})["y"]


def unaligned(x):
    result = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    result[...] = x
    assert not result.flags.aligned
    return result


@pytest.mark.parametrize(
    "form",
    [
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        np.asfortranarray,
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        unaligned,
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.tolist(),
        lambda x: tuple(x),
        lambda x: memoryview(array.array("f", x.flat)).cast("B").cast("f", x.shape),
    ],
)
def test_every_form_gives_the_result_of_a_clean_array(form):
    np.testing.assert_array_equal(run(form(X)), run(X), strict=True)


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X)
    for tensor in (x, x.T.contiguous().T, x.clone().requires_grad_(), (-x * 1j).conj().imag):
        np.testing.assert_array_equal(run(tensor), run(X), strict=True)
    narrow = X.astype(ml_dtypes.bfloat16)
    assert run(x.bfloat16(), "bfloat16").tobytes() == run(narrow, "bfloat16").tobytes()
    with pytest.raises(graphkiln.InputError, match='input "x"'):
        run(x.to("meta"))


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("float", 0.1, np.float32(0.1)),
        ("float", 3, np.float32(3)),
        ("int32", 7, np.int32(7)),
        ("int64", 2.0, np.int64(2)),
        ("int64", np.int32(7), np.int64(7)),
        ("uint64", 2**64 - 1, np.uint64(2**64 - 1)),
        ("bool", True, np.True_),
        ("string", "clay", np.array("clay", object)),
    ],
)
def test_scalars_take_the_type_of_the_input(kind, value, expected):
    model = graphkiln.load(parse(f"g ({kind} x) => (y) {{ y = Identity(x) }}"))
    np.testing.assert_array_equal(model.run({"x": value})["y"], expected, strict=True)


@pytest.mark.parametrize("place", [0, 70, 199])
def test_any_byte_but_zero_is_true(place):
    raw = np.zeros(200, np.uint8)
    raw[place] = 2
    model = graphkiln.load(parse("g (bool[200] x) => (y) { y = Cast<to = 1>(x) }"))
    np.testing.assert_array_equal(model.run({"x": raw.view(bool)})["y"], raw != 0)


def test_results_and_state_share_nothing_with_a_fed_sequence():
    model = graphkiln.load(
        parse(
            """g (seq(float[2]) s, int64 at) => (seq(float[2]) same, y) {
                same = Identity(s)  y = SequenceAt(s, at)
            }"""
        )
    )
    item = np.ones(2, np.float32)
    session = model.session({"same": "s"})
    results = model.run({"s": [item], "at": 0})
    session.run({"s": [item], "at": 0})
    item[:] = 7
    for kept in (results["y"], results["same"][0], session.run({"at": 0})["y"]):
        np.testing.assert_array_equal(kept, [1, 1])


def test_lists_in_sequences_and_sessions():
    model = graphkiln.load(
        parse("g (seq(float[n]) x) => (y) { y = ConcatFromSequence<axis=0>(x) }")
    )
    assert model.run({"x": [[1, 2], [0.5]]})["y"].tolist() == [1, 2, 0.5]
    adder = graphkiln.load(parse("g (float[2] x, float[2] s) => (t) { t = Add(x, s) }"))
    session = adder.session({"t": "s"})
    session.run({"x": [1, 2]})
    assert session.state["s"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("given", "kind", "target"),
    [("float64", "float", "float32"), ("int64", "int32", "int32"), ("int64", "double", "float64")],
)
def test_a_lossy_type_is_refused_with_the_conversion(given, kind, target):
    with pytest.raises(graphkiln.InputError, match=rf'"x".*{given}.*astype\(np\.{target}\)'):
        run(X.astype(given), kind)


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        ([[1, 2, 3, 4.5]], "int64", "cannot hold 4.5"),
        ([[1, 2, 3, 300]], "uint8", "300"),
        ([[1, 2, 3, 1e300]], "float", "cannot hold 1e+300"),
        ([[0, 1, 0, 2]], "bool", "cannot hold 2"),
        ([[1, 2, 3, "4"]], "float", "something else"),
        ([[1, 2, 3, 4], [5]], "float", "inhomogeneous"),
    ],
)
def test_lists_that_do_not_fit_are_refused(value, kind, message):
    with pytest.raises(graphkiln.InputError, match=f'input "x".*{re.escape(message)}'):
        run(value, kind)


def test_paths_with_spaces_and_other_letters(tmp_path):
    path = tmp_path / "mes modèles" / "模型 1.onnx"
    path.parent.mkdir()
    model = parse("g (float[3, 4] x) => (y) { y = Add(x, w) }", w=X)
    onnx.save(model, path, save_as_external_data=True, location="poids é", size_threshold=0)
    np.testing.assert_array_equal(graphkiln.load(path).run({"x": X})["y"], 2 * X)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("\n\n<!DOCTYPE html>\n<html></html>", "HTML page"),
        ("\ufeff<html lang='en'>", "HTML page"),
    ],
)
def test_a_failed_download_is_named(tmp_path, text, message):
    (tmp_path / "model.onnx").write_text(text)
    with pytest.raises(graphkiln.ModelError, match=message):
        graphkiln.load(tmp_path / "model.onnx")
