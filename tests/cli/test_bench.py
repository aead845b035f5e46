import json
import math
import os
import sys
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import normal, parse

from graphkiln.benchmark import accuracy
from graphkiln.benchmark.harness import Method, compare
from graphkiln.benchmark.process import Process
from graphkiln.benchmark.ratios import geometric_mean, median_ratio
from graphkiln.benchmark.results import MEASURES, Comparison, Result, mean_ratio
from graphkiln.cli import bench

BRIEF = {"threads": 1, "starts": 1, "fewest_rounds": 2, "most_rounds": 2, "turn_seconds": 0}


@pytest.fixture
def model(tmp_path):
    text = "g (float[n, 8] x) => (float[n, 4] y) { p = MatMul(x, w) y = Relu(p) }"
    onnx.save(parse(text, w=normal(8, 4)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def measured(engine, right=True, failure=None, **samples):
    return Result(engine, samples, failure, right)


def test_engines_are_checked_then_measured(command, model):
    words = ("--against=onnxruntime", "--rounds=1", "--threads=1", "--dim=n=3", "--json")
    status, out, _ = command("bench", model, *words)
    report = json.loads(out)["model.onnx"]
    ours, peer = report["results"]
    assert status == 0 and (ours["engine"], peer["engine"]) == ("graphkiln", "onnxruntime")
    assert report["reference"] == "onnxruntime with its optimizer off"
    assert report["ratio"] == pytest.approx(peer["seconds"] / ours["seconds"])
    assert report["interval"] == [None, None]
    for result in (ours, peer):
        assert result["right"] and result["error"] < 1e-5
        assert result["rounds"] == [result["seconds"]]
        assert result["first_seconds"] > 0 and result["peak_bytes"] > 1e7


def test_another_build_is_run_by_its_interpreter(command, model):
    python = Path("other", "python")
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\necho >> starts\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    words = ("--rounds=6", "--starts=1", "--threads=1", "--json")
    status, out, _ = command("bench", model, "--against", python, *words)
    report = json.loads(out)["model.onnx"]
    other = report["results"][1]
    assert status == 0 and other["engine"] == "other/python" and other["right"]
    assert Path("starts").read_text() == "\n" * 3  # To preload, from .onnx, and from .kiln.
    assert report["ratio"] is None and other["ratios"].keys() == MEASURES.keys()
    ratio = other["ratios"]["seconds"]
    assert ratio["low"] <= ratio["value"] <= ratio["high"]


def test_engines_take_turns_and_change_places_at_each_start(model):
    steps, engines = [], ["graphkiln", "onnxruntime"]
    method = Method(1, starts=2, fewest_rounds=3, budget_seconds=0, turn_seconds=0)
    compare(model, {"x": normal(1, 8)}, engines[1:], method, steps.append)
    assert [step.split()[-1] for step in steps if step.startswith("Round")] == engines * 3
    loads = [step.split()[-1] for step in steps if step.startswith("Loading with")]
    assert loads == engines + engines[::-1]


def test_a_worker_is_stopped_between_requests():
    with Process("graphkiln") as process:
        for _ in range(2):
            assert process.ask("peak_bytes") > 0
            assert os.WIFSTOPPED(os.waitpid(process._child.pid, os.WUNTRACED)[1])


def test_a_peer_that_refuses_the_model_does_not_stop_the_run(model):
    proto = onnx.load(model)
    proto.ir_version = 999
    onnx.save(proto, model)
    comparison = compare(model, {"x": normal(1, 8)}, ["onnxruntime"], Method(**BRIEF))
    assert comparison.reference == "graphkiln with its optimizer off"
    assert comparison.ours.right and comparison.ratio() is None
    assert "IR version" in comparison.results[1].failure


def test_a_result_beyond_the_tolerance_fails(model, capsys):
    comparison = compare(model, {"x": normal(1, 8)}, [], Method(**BRIEF, tolerance=-1))
    bench.print_results({"m": comparison})
    assert bench.conclude({"m": comparison}) == 1
    assert "WRONG" in capsys.readouterr().out


def test_ratio_is_to_the_faster_peer_and_only_for_a_right_result():
    rivals = [
        measured("a", seconds=[1, 9, 9]),
        measured("b", right=False, seconds=[3, 3, 3]),
        measured("c", failure="no", seconds=[1]),
        measured("old/python", seconds=[1, 1, 1]),
    ]
    comparison = Comparison(1, "", [measured("graphkiln", seconds=[2, 2, 2]), *rivals])
    assert comparison.ratio().value == pytest.approx(1.5)
    assert comparison.ratio("old/python").value == pytest.approx(0.5)
    assert comparison.ratio("c") is None and mean_ratio([comparison], "c") is None
    comparison.ours.right = False
    assert comparison.ratio() is None


def test_a_start_from_kiln_meets_a_builds_own_and_a_peers_from_onnx():
    results = [
        measured("graphkiln", first_seconds=[4], compiled_first_seconds=[1]),
        measured("old/python", first_seconds=[5], compiled_first_seconds=[2]),
        measured("a", first_seconds=[8]),
    ]
    for rival, expected in ("old/python", 2), ("a", 8):
        ratio = Comparison(1, "", results).ratio(rival, "compiled_first_seconds")
        assert ratio.value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("count", "low", "high"), [(5, math.nan, math.nan), (6, 1, 6), (12, 3, 10), (100, 40, 61)]
)
def test_the_interval_is_the_sign_tests_whatever_the_drift(count, low, high):
    random = np.random.default_rng(0)
    drift, ratios = random.uniform(1, 9, count), random.permutation(count) + 1
    ratio = median_ratio(drift * ratios, drift)
    assert ratio[1:] == pytest.approx((low, high), nan_ok=True)
    assert ratio.value == pytest.approx((count + 1) / 2, rel=0.02)


def test_the_geometric_means_interval_covers_the_truth():
    noise = np.random.default_rng(0).lognormal(0, 0.1, (400, 4, 25))
    means = [
        geometric_mean([median_ratio(rounds * 2**i, [1] * 25) for i, rounds in enumerate(run)])
        for run in noise
    ]
    assert 0.92 < np.mean([mean.low < 2**1.5 < mean.high for mean in means]) < 0.99


def test_an_absent_or_unknown_rival_is_named(command, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    status, _, err = command("bench", model, "--against", "openvino")
    assert status == 1 and "openvino is not installed" in err
    for rival in ("abacus", "no/python", model):
        assert command("bench", model, "--against", rival).status == 2
    venv.create("bare")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    status, _, err = command("bench", model, "--against", "bare/bin/python")
    assert status == 1 and "bare/bin/python cannot be measured" in err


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
