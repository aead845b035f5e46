import json
import math
import sys

import numpy as np
import onnx
import pytest
from harness import normal, parse

from graphkiln.benchmark import accuracy
from graphkiln.benchmark.harness import Comparison, Method, Result, compare
from graphkiln.cli import bench

BRIEF = {"threads": 1, "rounds": 2, "turn_seconds": 0, "pause_seconds": 0}


@pytest.fixture
def model(tmp_path):
    text = "g (float[n, 8] x) => (float[n, 4] y) { p = MatMul(x, w) y = Relu(p) }"
    onnx.save(parse(text, w=normal(8, 4)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_engines_are_checked_then_measured(command, model):
    words = ("--against=onnxruntime", "--rounds=1", "--threads=1", "--dim=n=3", "--json")
    status, out, _ = command("bench", model, *words)
    report = json.loads(out)["model.onnx"]
    ours, peer = report["results"]
    assert status == 0 and (ours["engine"], peer["engine"]) == ("graphkiln", "onnxruntime")
    assert report["reference"] == "onnxruntime with its optimizer off"
    assert report["ratio"] == peer["seconds"] / ours["seconds"]
    for result in (ours, peer):
        assert result["right"] and result["error"] < 1e-5
        assert result["rounds"] == [result["seconds"]]
        assert result["first_seconds"] > 0 and result["peak_bytes"] > 1e7


def test_engines_take_turns(model):
    steps = []
    compare(model, {"x": normal(1, 8)}, ["onnxruntime"], Method(**BRIEF), steps.append)
    turns = [step.split()[-1] for step in steps if step.startswith("Round")]
    assert turns == ["graphkiln", "onnxruntime"] * 2


def test_a_peer_that_refuses_the_model_does_not_stop_the_run(model):
    proto = onnx.load(model)
    proto.ir_version = 999
    onnx.save(proto, model)
    comparison = compare(model, {"x": normal(1, 8)}, ["onnxruntime"], Method(**BRIEF))
    assert comparison.reference == "graphkiln with its optimizer off"
    assert comparison.ours.right and comparison.ratio is None
    assert "IR version" in comparison.results[1].failure


def test_a_result_beyond_the_tolerance_fails(model, capsys):
    comparison = compare(model, {"x": normal(1, 8)}, [], Method(**BRIEF, tolerance=-1))
    assert bench.report({"m": comparison}, as_json=False) == 1
    assert "WRONG" in capsys.readouterr().out


def test_ratio_is_to_the_faster_peer_and_only_for_a_right_result():
    peers = [Result("a", right=True, seconds=6), Result("b", seconds=3), Result("c", failure="no")]
    assert Comparison(1, "", [Result("graphkiln", right=True, seconds=2), *peers]).ratio == 1.5
    assert Comparison(1, "", [Result("graphkiln", seconds=2), *peers]).ratio is None


def test_an_absent_or_unknown_peer_is_named(command, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    status, _, err = command("bench", model, "--against", "openvino")
    assert status == 1 and "openvino is not installed" in err
    assert command("bench", model, "--against", "abacus").status == 2


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1, 2.5], [1, 2], 0.25),
        ([0.001], [0], 0.1),
        ([], [], 0),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 2], 0.5),
        ([np.nan], [1], math.inf),
        ([-np.inf], [np.inf], math.inf),
        ([[1]], [1], math.inf),
        (["a"], ["a"], 0),
        (["a"], ["b"], math.inf),
    ],
)
def test_error_measure(actual, expected, error):
    assert accuracy.error([np.array(actual)], [np.array(expected)]) == pytest.approx(error)


def test_measures_take_the_worst_output():
    same, turned = np.array([1.0, 0]), np.array([1.0, 1])
    assert accuracy.error([same, [{"k": 3.0}], None], [same, [{"k": 2.0}], None]) == 0.5
    assert accuracy.cosine([same, turned], [same, same]) == pytest.approx(0.5**0.5)
    assert accuracy.error([same], [same, same]) == math.inf


def test_the_error_counts_imaginary_parts():
    assert accuracy.error(np.complex64([4 + 2j]), np.complex64([4 + 1j])) == 0.25


@pytest.mark.parametrize("name", ["bench", "verify"])
def test_a_tolerance_is_a_number(command, name):
    assert command(name, "model.onnx", "--tolerance", "nan").status == 2
