"""`precision` from load to file and back, and the tools that measure and bound its error."""

import itertools
import json
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from harness import normal, parse

import graphkiln
from graphkiln import _core, precision
from graphkiln._engine import kiln
from graphkiln.benchmark.accuracy import error
from graphkiln.search import timing
from graphkiln.search.cache import TuningCache

WIDTH, ROWS, DEPTH, WEAK = 128, 48, 16, 5
SAMPLES = [{"x": normal(ROWS + seed, WIDTH, seed=seed)} for seed in range(4)]

narrows = pytest.mark.skipif(
    not any(name.startswith("fixed8") for name in _core.micro_kernels()),
    reason="this processor has no narrow kernels",
)


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_PAIRS", 5)


def network(depth=DEPTH, prefix=""):
    """Residual layers. The weak one's inputs hold outliers that its weights ignore."""
    weights = {f"w{i}": normal(WIDTH, WIDTH, seed=i) / WIDTH for i in range(depth)}
    weights["spikes"] = np.where(np.arange(WIDTH) % 8, 1.5, 5000).astype(np.float32)
    weights[f"w{WEAK}"][::8] = 0
    lines = [
        f"a{i} = {'Pow(spikes, t)' if i == WEAK else 'Identity(t)'}".replace("t)", f"t{i})")
        + f" m{i} = MatMul(a{i}, w{i}) s{i} = Add(m{i}, t{i}) t{i + 1} = Tanh(s{i})"
        for i in range(depth)
    ]
    text = f"g (float[?, {WIDTH}] x) => (y) {{ t0 = Tanh(x) {' '.join(lines)} y = Neg(t{depth}) }}"
    model = parse(text, **weights)
    for node in model.graph.node:
        node.name = prefix + node.output[0]
    return model


def narrow(source=None, setting="8-bit", **options):
    return graphkiln.load(source or network(), precision=setting, **options)


def result(model):
    return model.run(SAMPLES[0])["y"]


def worst_error(model):
    exact = graphkiln.load(network(), optimize=False)
    return max(error(model.run(feeds), exact.run(feeds)) for feeds in SAMPLES)


@pytest.fixture(scope="module")
def bound():
    return worst_error(narrow()) / 3


@pytest.mark.parametrize("setting", ["int8", "", 8, ["8-bit"]])
def test_a_bad_value_lists_the_good_ones(setting):
    with pytest.raises(graphkiln.InputError, match='"32-bit", "16-bit", "8-bit" or None'):
        narrow(setting=setting)


def test_without_the_optimizer_it_is_float32(tmp_path):
    with pytest.raises(graphkiln.InputError, match="needs the optimizer"):
        narrow(optimize=False)
    narrow().save(tmp_path / "m.kiln")
    plain = graphkiln.load(tmp_path / "m.kiln", optimize=False)
    assert plain.precision is None and worst_error(plain) < 1e-5


@pytest.mark.parametrize("setting", [None, "32-bit", "16-bit", "8-bit"])
def test_files_and_pickles_keep_it(setting, tmp_path, monkeypatch):
    model = narrow(setting=setting)
    model.save(tmp_path / "m.kiln")
    copies = [pickle.loads(pickle.dumps(model)), graphkiln.load(tmp_path / "m.kiln")]
    monkeypatch.setattr(kiln, "plan_key", lambda: b"another processor")
    for copy in [*copies, graphkiln.load(tmp_path / "m.kiln")]:
        assert (copy.precision, repr(copy)) == (setting, repr(model))
        np.testing.assert_array_equal(result(copy), result(model))


@pytest.mark.parametrize(
    ("saved", "asked"),
    [*itertools.product([None, "32-bit", "8-bit"], ["32-bit", "16-bit", "8-bit"])],
)
def test_an_argument_overrides_the_file(saved, asked, tmp_path):
    narrow(setting=saved).save(tmp_path / "m.kiln")
    model = narrow(tmp_path / "m.kiln", asked)
    assert model.precision == asked and (model._compiler.plan is not None) == (saved == asked)
    np.testing.assert_array_equal(result(model), result(narrow(setting=asked)))


def test_a_file_with_an_unknown_precision_is_refused(tmp_path):
    model = narrow()
    model._compiler = model._compiler.with_options(precision="4-bit")
    model.save(tmp_path / "m.kiln")
    with pytest.raises(graphkiln.UnsupportedError, match="precision of '4-bit'"):
        graphkiln.load(tmp_path / "m.kiln")


def test_tuning_results_are_kept_apart(tmp_path):
    TuningCache("cpu", 1, tmp_path).put("p", {"block_rows": 12})
    found = [TuningCache("cpu", 1, tmp_path, p).get("p") for p in ("32-bit", "16-bit", "8-bit")]
    assert found == [{"block_rows": 12}, None, None]


def test_libraries_get_it_through_install(tmp_path):
    onnx.save(network(), tmp_path / "m.onnx")
    script = """
import graphkiln.compat.onnxruntime
graphkiln.compat.onnxruntime.install(precision="8-bit")
import onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
print(*(ort.InferenceSession("m.onnx", o)._model.precision for o in (None, options)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"8-bit None\n"


@narrows
def test_measuring_finds_the_layer_that_loses_most():
    model = narrow()
    report = precision.measure(model, SAMPLES)
    assert report.error == pytest.approx(worst_error(model), rel=0.01)
    assert len(report.layers) == DEPTH and report.layers[0].node == f'MatMul "m{WEAK}"'
    assert report.layers[0].error > 5 * report.layers[1].error > 0


@narrows
def test_one_wide_layer_is_enough(bound):
    model, report = precision.limit_error(narrow(), SAMPLES, bound)
    assert model.layer_precisions == {f'MatMul "m{WEAK}"': "16-bit"}
    assert report.error <= bound and worst_error(model) <= bound


@narrows
@pytest.mark.parametrize("setting", ["8-bit", "16-bit"])
@pytest.mark.parametrize("limit", [1, 1e-2, 1e-3, 1e-4, 1e-5, 0])
def test_any_limit_is_met_in_few_trials(setting, limit):
    lines = []
    model, report = precision.limit_error(narrow(setting=setting), SAMPLES, limit, lines.append)
    assert report.error <= limit and worst_error(model) <= limit + 2e-6
    assert sum(line.startswith("Trying") for line in lines) <= 7
    if limit in (0, 1):
        assert (model.precision, model.layer_precisions) == (setting if limit else "32-bit", {})


@narrows
@pytest.mark.parametrize("prefix", ["", "long/" * 37 + "name/"])
def test_the_choice_survives_a_new_plan(prefix, bound, tmp_path, monkeypatch):
    model, _ = precision.limit_error(narrow(network(prefix=prefix)), SAMPLES, bound)
    model.save(tmp_path / "m.kiln")
    monkeypatch.setattr(kiln, "plan_key", lambda: b"another processor")
    copies = [narrow(tmp_path / "m.kiln", setting) for setting in (None, "8-bit")]
    for copy in [*copies, pickle.loads(pickle.dumps(model))]:
        assert copy.layer_precisions == model.layer_precisions != {}
        np.testing.assert_array_equal(result(copy), result(model))
    assert narrow(tmp_path / "m.kiln", "16-bit").layer_precisions == {}


@narrows
def test_layers_in_a_loop_can_be_widened():
    text = f"""g (float[?, {WIDTH}] x) => (y) {{
        y = Loop(count, , x) <body = b (i, go, t) => (on, u) {{
            on = Identity(go)  m = MatMul(t, w)  u = Tanh(m) }}> }}"""
    model = narrow(parse(text, count=np.array(3), w=normal(WIDTH, WIDTH) / 11))
    before = precision.measure(model, SAMPLES)
    assert len(before.layers) == 1 and np.isnan(before.layers[0].error)
    model, after = precision.limit_error(model, SAMPLES, before.error / 10)
    assert [*model.layer_precisions.values()] == ["16-bit"] and after.error <= before.error / 10


@narrows
def test_a_table_counts_as_a_layer():
    text = "g (int64[?] ids) => (y) { y = Gather(table, ids) }"
    model, feeds = narrow(parse(text, table=normal(4096, 256))), {"ids": np.arange(9)}
    report = precision.measure(model, feeds)
    assert report.layers == [('Gather "y"', "8-bit", report.error)] and report.error > 0


def test_a_model_that_draws_numbers_meets_no_limit():
    model = narrow(parse("g (float[?, ?] x) => (y) { y = RandomNormalLike(x) }"))
    with pytest.raises(graphkiln.InputError, match="two runs in float32 differ"):
        precision.limit_error(model, SAMPLES, 1e-3)


@pytest.mark.parametrize(
    ("setting", "samples", "limit", "message"),
    [
        (None, SAMPLES, 1, "must be loaded with a precision"),
        ("8-bit", [], 1, "samples are a dict"),
        ("8-bit", SAMPLES[0]["x"], 1, "samples are a dict"),
        ("8-bit", {"z": 1}, 1, '"z"'),
        ("8-bit", SAMPLES, -1, "max_error"),
        ("8-bit", SAMPLES, float("nan"), "max_error"),
    ],
)
def test_bad_arguments(setting, samples, limit, message):
    with pytest.raises(graphkiln.InputError, match=message):
        precision.limit_error(narrow(setting=setting), samples, limit)


@pytest.fixture
def files(command):
    onnx.save(network(), "m.onnx")
    np.savez("stack.npz", x=np.stack([feeds["x"][:ROWS] for feeds in SAMPLES]))
    np.savez("one.npz", **SAMPLES[3])
    np.save("two.npy", SAMPLES[2]["x"])


@narrows
def test_verify_reports_error_speed_and_layers(command, files):
    words = "verify", "m.onnx", "--precision", "8-bit", "-i", "stack.npz"
    status, out, _ = command(*words)
    assert status == 0 and f'MatMul "m{WEAK}"' in out and "× as fast" in out
    status, out, _ = command(*words, "--tolerance", "1e-5", "--json")
    report = json.loads(out)
    assert status == 1 and report["errors"]["y"] > 1e-5 and len(report["layers"]) == DEPTH


def test_compile_meets_a_limit_on_every_sample(command, files):
    inputs = "-i", "stack.npz", "-i", "one.npz", "-i", "two.npy"
    status, out, _ = command(
        "compile", "m.onnx", "--precision", "8-bit", "--max-error", "2e-3", *inputs, "--json"
    )
    report = json.loads(out)
    assert status == 0 and report["samples"] == 6 and report["errors"]["y"] <= 2e-3
    assert graphkiln.load("m.kiln").layer_precisions == report["layer_precisions"]
    assert command("verify", "m.kiln", "--tolerance", "2e-3", *inputs).status == 0


@narrows
def test_compile_says_when_only_float32_will_do(command, files):
    outcome = command("compile", "m.onnx", "--precision=8-bit", "--max-error=0", "-i", "one.npz")
    assert outcome.status == 0 and "Nothing narrower than float32" in outcome.err


@pytest.mark.parametrize("words", [("--precision", "8-bit"), ("-i", "one.npz")])
def test_a_limit_needs_a_precision_and_real_inputs(command, files, words):
    outcome = command("compile", "m.onnx", "--max-error", "0.1", *words)
    assert outcome.status != 0 and "--max-error needs" in outcome.err
