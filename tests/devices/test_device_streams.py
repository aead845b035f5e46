"""Streams, threads and recordings, on stand-ins that punish what a real accelerator would."""

import ctypes
import itertools
import os
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import stand_ins
from harness import assert_close, normal, parse
from on_device import agree

import graphkiln
from graphkiln import devices
from graphkiln.devices import survey
from graphkiln.devices.plugin import BusyQueue


def network():
    """Its products are too short for TF32."""
    return parse(
        """g (float[n, 8] x) => (y) {
            a = MatMul(x, w)  b = Add(a, x)  c = MatMul(b, w)  y = Add(c, a)
        }""",
        w=normal(8, 8),
    )


def check(model, rows, seed=0):
    x, w = normal(rows, 8, seed=seed), normal(8, 8)
    assert_close(model.run({"x": x})["y"], (x @ w + x) @ w + x @ w)


def in_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@pytest.fixture
def having(equip, monkeypatch):
    """A stand-in with only these operators and slots, so that there is no choice of route."""
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")

    def apply(prefix, **slots):
        equip(**stand_ins.settings(prefix) | {"only": list(slots), "slots": slots})

    return apply


@pytest.mark.parametrize(
    ("prefix", "strays"),
    [
        ("nvidia+aten", set()),
        ("ascend+aten", {("Gemm", 2), ("Exp", 8)}),
        ("cambricon+aten", {("Gemm", 2)}),
    ],
)
def test_trials_find_the_calls_that_keep_no_order(prefix, strays, device, having):
    having(prefix, Gemm=[0, 2], Exp=[8])
    findings = survey.findings_for(devices.installed_plugin(), device, 0)
    assert {(f.name, f.slot) for f in findings if f.strays} == strays
    assert {(f.name, f.slot) for f in findings if not f.fault} >= {("Gemm", 2), ("Exp", 8)}


def test_a_call_that_outlasts_the_backlog_is_not_trusted(device, having, monkeypatch):
    having("ascend", Add=[0])
    queue = BusyQueue(devices.installed_plugin().load(), device, 0)
    x, y = normal(4), normal(4, seed=1)
    queue.call("Add", 0, [x, x, y])
    assert_close(y, 2 * x)
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    with pytest.raises(graphkiln.ResourceError, match="backlog may have ended"):
        queue.call("Add", 0, [x, x, y])


@pytest.mark.parametrize(("prefix", "drains"), [("ascend+aten", 2), ("nvidia+aten", 0)])
def test_only_a_change_of_streams_waits(prefix, drains, device, having, counters):
    having(prefix, Mul=[0], Sin=[8], Gemm=[2])
    text = """g (float[8, 8] x) => (y) {
        a = Mul(x, x)  b = Sin(a)  c = MatMul(b, x)  d = Mul(c, x)  e = Mul(d, a)  y = Sin(e)
    }"""
    feeds = {"x": normal(8, 8)}
    model = agree(parse(text), feeds, device, tolerance=1e-4)
    counters.drains = counters.replays = 0
    model.run(feeds)
    assert (counters.drains, counters.replays) == (drains, 1)


def test_torch_npu_holds_no_call_back(device, equip, hidden_library, tmp_path, monkeypatch):
    equip(only=["Add", "Gemm"])
    (tmp_path / "torch_npu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
    plugin = devices.Plugin(hidden_library, ["torch_npu"])
    monkeypatch.setattr(devices, "installed_plugin", lambda: plugin)
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "1")
    with pytest.raises(graphkiln.ResourceError, match="set TASK_QUEUE_ENABLE=0"):
        graphkiln.load(network(), device=device)
    monkeypatch.delenv("TASK_QUEUE_ENABLE")
    check(graphkiln.load(network(), device=device), 2)
    assert os.environ["TASK_QUEUE_ENABLE"] == "0"


def test_one_thread_uses_two_devices(device, having, counters):
    having("nvidia", Add=[0], Gemm=[0])
    models = [graphkiln.load(network(), device=f"{device}:{index}") for index in (0, 1)]

    def alternate(models):
        for seed in range(3):
            for model in models:
                check(model, 2, seed)

    counters.replays = 0
    in_a_new_thread(alternate, models)
    assert counters.replays == 2
    fresh = [graphkiln.load(network(), device=f"{device}:{index}") for index in (1, 0)]
    in_a_new_thread(alternate, fresh)


def test_a_thread_makes_no_handle_during_a_capture(device, having, counters):
    having("nvidia", Add=[0], Gemm=[0])
    model = graphkiln.load(network(), device=device)
    counters.replays = counters.failed_recordings = 0
    for seed in range(3):
        in_a_new_thread(check, model, 2, seed)
    assert (counters.replays, counters.failed_recordings) == (1, 0)


@pytest.mark.parametrize("deed", ["prepare", "call ATen", "free"])
def test_a_capture_is_safe_from_other_threads(deed, device, having, counters, hidden_library):
    having("nvidia+aten", Add=[0], Gemm=[2])
    library = ctypes.CDLL(hidden_library)
    sums = parse("g (float[3] x) => (y) { a = Add(x, x)  y = Add(a, x) }")
    recorded, feeds = graphkiln.load(sums, device=device), {"x": normal(3)}
    others = [graphkiln.load(network(), device=device)]
    recorded.run(feeds)
    check(others[0], 2)

    counters.recordings = counters.failed_recordings = 0
    ctypes.c_int.in_dll(library, "hidden_pause_ms").value = 200
    with ThreadPoolExecutor(1) as thread:
        capturing = thread.submit(recorded.run, feeds)
        while not ctypes.c_int.in_dll(library, "hidden_paused") and not capturing.done():
            time.sleep(0.001)
        others.clear() if deed == "free" else check(others[0], 5 if deed == "prepare" else 2)
        assert_close(capturing.result()["y"], 3 * feeds["x"])
    assert (counters.recordings, counters.failed_recordings) == (1, 0)


def test_threads_load_run_and_drop_models_on_two_devices(device, having, counters):
    having("nvidia+aten", Add=[0], Gemm=[0])
    shared = [graphkiln.load(network(), device=f"{device}:{index}") for index in (0, 1)]

    def work(seed):
        own = graphkiln.load(network(), device=f"{device}:{seed % 2}")
        for step in range(8):
            for model in (own, *shared):
                check(model, 2 + step // 4, seed)

    counters.failed_recordings = 0
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(12)))
    assert counters.failed_recordings == 0


def test_a_recording_does_not_outlive_its_workspace(device, having, counters):
    having("ascend+aten", Add=[0], Sin=[8])
    text = "g (float[n] x, float[m] z) => (y, w) { a = Add(x, x)  y = Add(a, x)  w = Sin(z) }"
    model = graphkiln.load(parse(text), device=device)

    def replays(n, m=1):
        x, counters.replays = normal(n), 0
        assert_close(model.run({"x": x, "z": normal(m)})["y"], 3 * x)
        return counters.replays

    replays(1, 50_000)  # so that the arena, which takes its recordings with it, never has to grow
    assert [replays(2) for _ in range(3)] == [0, 0, 1]
    replays(500)
    assert [replays(2) for _ in range(4)] == [0, 0, 0, 1]


def test_ever_new_shapes_do_not_keep_a_model_recording(device, having, counters):
    having("ascend", Add=[0], Gemm=[0])
    model = graphkiln.load(network(), device=device)
    counters.recordings = 0
    for rows in range(60, 20, -1):
        check(model, rows)
        check(model, 2)
    assert 1 <= counters.recordings <= 5
