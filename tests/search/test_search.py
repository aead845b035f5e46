"""The search as users meet it. No test is timed: a referee says who wins each race."""

import json
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import assert_close, fix_shapes, normal, parse, reference, single

import graphkiln
from graphkiln import search
from graphkiln.search import cache, contest, derivation, driver, rules, timing
from graphkiln.search.expressions import describe
from pyinfinitensor import backend
from pyinfinitensor.onnx import OnnxStub

FORMAT_1 = Path(__file__).with_name("tuning_cache_1")
FEEDS = {"x": normal(2, 8, 12, 12)}
WON, LOST = timing.Race(2, 1, 0.01), timing.Race(1, 1, 0.01)


def network(batch=2):
    return parse(
        f"""g (float[{batch}, 8, 12, 12] x) => (float[{batch}, 4, 24, 5] y) {{
            a = Conv <dilations = [2, 2], pads = [2, 2, 2, 2]> (x, w1, bias) b = Relu(a)
            c = Conv <dilations = [2, 2], pads = [2, 2, 2, 2]> (b, w2, bias) d = Relu(c)
            e = ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1]> (d, up)
            y = Einsum <equation = "nchw,vw->nchv"> (e, mix)
        }}""",
        w1=normal(8, 8, 3, 3),
        w2=normal(8, 8, 3, 3, seed=1),
        bias=normal(8),
        up=normal(8, 4, 4, 4),
        mix=normal(5, 24),
    )


@pytest.fixture
def referee(monkeypatch):
    """Says who wins alone and in the whole model. The result lists the races run alone."""

    def appoint(alone=WON, whole=WON):
        races = []

        def race(holder, challenger, feeds, patience):
            if feeds is FEEDS:
                return whole
            races.append(challenger)
            return alone

        monkeypatch.setattr(timing, "race", race)
        return races

    return appoint


@pytest.fixture
def likeliest_only(monkeypatch):
    def candidates(original):
        yield contest.Candidate(next(derivation.derive(original)).program, "derived")

    monkeypatch.setattr(contest, "candidates", candidates)


def check_outputs(model):
    assert_close(list(model.run(FEEDS).values()), reference(network(), FEEDS), 1e-4)


def check_derived(referee, original, feeds):
    referee()
    model, report = search.search(graphkiln.load(fix_shapes(original, feeds)), feeds)
    assert "derived" in report.changes[0].why_equal
    assert_close(list(model.run(feeds).values()), reference(original, feeds), 1e-4)


def test_a_result_runs_saves_and_exports(referee, likeliest_only, tmp_path):
    referee()
    model, report = search.search(graphkiln.load(network()), FEEDS)
    assert [len(change.nodes) for change in report.changes] == [2, 1, 1]
    assert report.speedup == 2  # measured once more, not multiplied up
    assert all("exact test" in change.why_equal for change in report.changes)
    check_outputs(model)
    model.save(tmp_path / "m.kiln")
    for options in ({}, {"optimize": False}, {"disable": ["identity"]}):
        check_outputs(graphkiln.load(tmp_path / "m.kiln", **options))
    restored = graphkiln.load(tmp_path / "m.kiln")
    assert restored._core.operator_types() == model._core.operator_types()
    assert len(json.loads(restored._compiler.tuning)["trials"]) == len(report.trials)
    exported = restored.to_onnx()
    onnx.checker.check_model(exported, full_check=True)
    assert {node.domain for node in exported.graph.node} == {""}
    assert_close(reference(exported, FEEDS), reference(network(), FEEDS), 1e-4)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_layouts_cancel_across_bias_and_activation(referee, monkeypatch, is_wrong):
    """A wrong merger is left out by the exact test alone."""

    def dense(original):
        for program, *_ in derivation.derive(original) if "dilations" in describe(original) else ():
            if describe(program).count("[8,8,6,6]") == 2 and "dilations" not in describe(program):
                return [contest.Candidate(program, "derived")]
        return []

    referee()
    monkeypatch.setattr(contest, "candidates", dense)
    if is_wrong:
        monkeypatch.setattr(contest, "TOLERANCE", np.inf)
        monkeypatch.setattr(rules, "merge", lambda outer, _: outer)
    model, _ = search.search(graphkiln.load(network()), FEEDS)
    assert model._core.operator_types().count("graphkiln.AffineSum") == (4 if is_wrong else 2)
    check_outputs(model)


@pytest.mark.parametrize("loses", ["alone", "whole"])
def test_the_original_stays_unless_it_is_beaten_twice(referee, loses):
    referee(**{loses: LOST})
    original = graphkiln.load(network())
    model, report = search.search(original, FEEDS)
    assert model is original and report.candidates > 0 and not report.changes
    assert "Nothing was faster" in str(report)


def test_a_last_timing_that_is_slower_gives_back_the_original(referee, likeliest_only, monkeypatch):
    referee()
    original, races = graphkiln.load(network()), iter([WON] * 3 + [timing.Race(1, 2, 0.01)])
    monkeypatch.setattr(driver.Search, "_race", lambda *_: next(races))
    model, report = search.search(original, FEEDS)
    assert model is original and not model._compiler.tuning
    assert (report.changes, report.speedup, report.undone_at) == ([], 1, 0.5)
    assert "Undone" in str(report)


def test_gains_lost_in_the_noise_are_tried_again_together(referee, likeliest_only):
    referee(whole=timing.Race(1.02, 1, 0.05))
    _, report = search.search(graphkiln.load(network()), FEEDS)
    assert [len(trial.changes) for trial in report.trials] == [1, 1, 1, 3]
    assert not report.changes


@pytest.mark.parametrize("check", ["exact", "floating-point"])
def test_either_check_alone_stops_a_wrong_candidate(referee, monkeypatch, check):
    def shifted(original):
        program = next(derivation.derive(original)).program
        if program.operator == "ai.graphkiln.AffineSum":
            yield contest.Candidate(program._replace(offsets=(1, *program.offsets[1:])), "wrong")

    referee()
    monkeypatch.setattr(contest, "candidates", shifted)
    if check == "exact":
        monkeypatch.setattr(contest, "TOLERANCE", np.inf)
    else:
        monkeypatch.setattr(contest.equivalence, "are_equal", lambda a, b: True)
    model, report = search.search(graphkiln.load(network()), FEEDS)
    assert not any("wrong" in change.why_equal for change in report.changes)
    check_outputs(model)


@pytest.mark.parametrize("ending", ["interrupted", "out of time"])
def test_an_early_end_keeps_the_best_so_far(referee, likeliest_only, monkeypatch, ending):
    def progress(text):
        if text.startswith("Problem 2"):
            if ending == "interrupted":
                raise KeyboardInterrupt
            monkeypatch.setattr(driver.Search, "_seconds_left", lambda _: 0)

    referee()
    model, report = search.search(graphkiln.load(network()), FEEDS, progress=progress)
    assert (report.ending, len(report.changes)) == (ending, 1)
    check_outputs(model)


def test_free_sizes_are_tuned_and_stay_free(referee):
    referee()
    model, report = search.search(graphkiln.load(network("N")), FEEDS)
    assert report.problems_with_free_sizes == 3
    assert {change.why_equal for change in report.changes} == {"the same operator"}
    other = {"x": normal(3, 8, 12, 12)}
    assert_close(list(model.run(other).values()), reference(network("N"), other), 1e-4)


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding(referee, likeliest_only, padding):
    original, feeds = single(
        "Conv",
        normal(1, 2, 9, 10),
        normal(3, 2, 4, 3),
        constant=[1],
        auto_pad=padding,
        strides=[1, 2],
    )
    check_derived(referee, original, feeds)


@pytest.mark.parametrize(
    "form",
    [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"output_shape": [9, 12]},
        {"output_shape": [13, 13]},
        {"output_shape": [10, 10], "output_padding": [1, 0], "auto_pad": "SAME_UPPER"},
    ],
)
def test_implied_padding_of_a_transposed_convolution(referee, likeliest_only, form):
    operands = normal(1, 2, 5, 6), normal(2, 3, 4, 3)
    check_derived(
        referee, *single("ConvTranspose", *operands, constant=[1], strides=[2, 2], **form)
    )


@pytest.mark.parametrize(("w", "x"), [((5, 5), (5, 5)), ((3, 4), (2, 4, 6)), ((2, 3, 4), (4, 6))])
def test_a_product_with_its_weights_first(referee, likeliest_only, w, x):
    check_derived(referee, *single("MatMul", normal(*w), normal(*x, seed=1), constant=[0]))


def test_the_report_names_what_it_skips():
    source = parse(
        """g (float[2, 2] x, double[2, 2] d, float[2] v, bool c) => (a, b, e, f) {
            [free] a = MatMul(x, x)  [wide] b = MatMul(d, u)  [vector] e = MatMul(v, w)
            f = If<then_branch = g1 () => (p) { [inner] p = MatMul(x, w) },
                   else_branch = g2 () => (q) { q = Abs(x) }>(c) }""",
        u=np.ones((2, 2)),
        w=normal(2, 2),
    )
    feeds = {"x": normal(2, 2), "d": np.ones((2, 2)), "v": normal(2), "c": True}
    text = str(search.search(graphkiln.load(source), feeds)[1])
    reasons = {"free": "not constant", "wide": "float64", "vector": "vector", "inner": "bodies"}
    for name, why in reasons.items():
        assert re.search(f'{why}.*\n  MatMul "{name}"', text), text


def test_tuning_comes_from_the_cache_the_second_time(referee):
    races = referee()
    _, first = search.tune(graphkiln.load(network()), FEEDS)
    timed = len(races)
    model, second = search.tune(graphkiln.load(network()), FEEDS)
    assert second.changes == first.changes != []
    assert len(races) - timed < timed / 2
    check_outputs(model)


@pytest.mark.parametrize("tile", cache.CHOICES["winograd_tile"])
@pytest.mark.parametrize("rows", [-1, 1, *cache.CHOICES["block_rows"], 2**62])
def test_every_setting_gives_the_same_convolution(tile, rows):
    operands = normal(2, 20, 19, 21), normal(24, 20, 3, 3)
    plain, feeds = single("Conv", *operands, constant=[1])
    tuned, _ = single("Conv", *operands, constant=[1], winograd_tile=tile, block_rows=rows)
    model = graphkiln.load(tuned)
    assert model._core.operator_types() == ["graphkiln.WinogradConv" if tile else "graphkiln.Conv"]
    assert_close(list(model.run(feeds).values()), reference(plain, feeds), 1e-4)


def test_a_gain_within_the_noise_is_no_win():
    assert timing.judge([(1.1, 1), (1.11, 1), (1.09, 1), (1.1, 1), (3, 1)]).is_won
    assert not timing.judge([(1.3, 1), (0.9, 1), (1.1, 1), (1.2, 1), (0.95, 1)]).is_won
    assert not timing.judge([(1.005, 1)] * 50).is_won


PROBLEM = "Conv(x[1,8,9,9], w[8,8,3,3])[1,8,7,7]"


def test_a_stored_cache_of_format_1_is_read():
    assert cache.TuningCache("example avx2", 2, FORMAT_1).get(PROBLEM) == {
        "winograd_tile": 2,
        "block_rows": 48,
    }
    assert cache.TuningCache("example avx2", 1, FORMAT_1).get(PROBLEM) is None
    assert cache.TuningCache("example avx512", 2, FORMAT_1).get(PROBLEM) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [('"version": 1', '"version": 2'), ("48", "47"), ("block_rows", "pads"), ("}", ""), ("{", "[")],
)
def test_a_damaged_or_newer_entry_is_a_miss(tmp_path, old, new):
    (entry,) = shutil.copytree(FORMAT_1, tmp_path / "copy").iterdir()
    entry.write_text(entry.read_text().replace(old, new))
    assert cache.TuningCache("example avx2", 2, entry.parent).get(PROBLEM) is None


def test_concurrent_writers_lose_and_tear_nothing(tmp_path):
    def write(rows):
        own = cache.TuningCache("example", 1, tmp_path)
        own.put(f"only {rows}", {"block_rows": rows})
        for _ in range(10):
            own.put("shared", {"block_rows": rows})
            seen.append(own.get("shared"))

    seen, choices = [], cache.CHOICES["block_rows"]
    writers = [threading.Thread(target=write, args=[rows]) for rows in choices]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, writers))
    assert len(seen) == 10 * len(choices) and None not in seen
    assert len(list(tmp_path.iterdir())) == len(choices) + 1


def test_the_command(command, referee, likeliest_only):
    referee()
    onnx.save(network(), "m.onnx")
    status, out, _ = command("compile", "m.onnx", "--search", "--budget", 600)
    assert status == 0 and "Kept" in out and "exact test" in out
    check_outputs(graphkiln.load("m.kiln"))
    assert command("optimize", "m.kiln", "-o", "searched.onnx").status == 0
    assert_close(reference(onnx.load("searched.onnx"), FEEDS), reference(network(), FEEDS), 1e-4)
    assert "--search" in command("compile", "m.onnx", "--budget", 5).err
    assert json.loads(command("compile", "m.onnx", "--tune", "--json").out)["ending"] == "finished"
    assert "optimized" in command("compile", "m.onnx", "--tune", "--no-optimize").err


def test_infinitensor_tunes_through_it(referee):
    races = referee()
    stub = OnnxStub(network(), backend.cpu_runtime())
    stub.inputs["x"].copyin_numpy(FEEDS["x"])
    stub.tune()
    assert races
    assert_close(stub.outputs["y"].copyout_numpy(), reference(network(), FEEDS)[0], 1e-4)


def test_bad_arguments():
    model = graphkiln.load(network())
    with pytest.raises(graphkiln.InputError, match="budget"):
        search.search(model, FEEDS, budget=float("nan"))
    with pytest.raises(graphkiln.InputError, match='"x"'):
        search.search(model, {})
