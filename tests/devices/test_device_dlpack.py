"""Tensors enter and leave a run without a trip through the host."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from harness import assert_close, normal, parse

import graphkiln


def producer(device, shape="n, 64"):
    return graphkiln.load(parse(f"g (float[{shape}] x) => (y) {{ y = Relu(x) }}"), device=device)


def test_tensors_pass_between_models_by_dlpack(device, counters):
    x = normal(3, 64)
    there = producer(device).run({"x": x}, on_device=True)["y"]
    assert there.__dlpack_device__() == (12, 0)
    text = (
        "g (float[n, 64] x) => (y, same, size) { y = Sin(x)  same = Identity(x)  size = Size(x) }"
    )
    model = graphkiln.load(parse(text), device=device)
    counters.uploaded_bytes = counters.downloaded_bytes = 0
    results = model.run({"x": there}, on_device=True)
    assert (counters.uploaded_bytes, counters.downloaded_bytes) == (8, 0)
    del there, model
    reader = graphkiln.load(parse("g (float[n, 64] x) => (y) { y = Identity(x) }"), device=device)
    assert_close(reader.run({"x": results["y"]})["y"], np.sin(np.maximum(x, 0)))
    assert_close(reader.run({"x": results["same"]})["y"], np.maximum(x, 0), 0)


def test_a_session_owns_the_state_that_it_is_lent(device, counters):
    text = "g (float[100] x, float[100] h) => (y, next) { next = Identity(x)  y = Add(x, h) }"
    session = graphkiln.load(parse(text), device=device).session({"next": "h"}, on_device=True)
    source, xs = producer(device, "100"), [abs(normal(100, seed=i)) for i in range(3)]
    counters.downloaded_bytes = 0
    for x in xs:
        y = session.run({"x": source.run({"x": x}, on_device=True)["y"]})["y"]
    assert counters.downloaded_bytes == 0
    assert_close(source.run({"x": y})["y"], xs[1] + xs[2])


def test_a_device_tensor_must_suit_the_model(device):
    there = producer(device).run({"x": normal(3, 64)}, on_device=True)["y"]
    doubles = parse("g (double[n, 64] x) => (y) { y = Relu(x) }")
    for model, message in [
        (producer("cpu"), '"x": it is on a device, but the model runs on the CPU'),
        (producer(f"{device}:1"), r"device \(12, 0\), but the model runs on \(12, 1\)"),
        (graphkiln.load(doubles, device=device), "has type float32, but the model takes float64"),
    ]:
        with pytest.raises(graphkiln.InputError, match=message):
            model.run({"x": there})
    with pytest.raises(graphkiln.InputError, match="loaded on a device"):
        producer("cpu").run({"x": normal(3, 64)}, on_device=True)
    with pytest.raises(graphkiln.InputError, match="rules out"):
        producer(device).run({"x": there}, out={"y": normal(3, 64)}, on_device=True)


def test_a_run_has_finished_with_what_it_was_lent(device):
    text = "g (float[100] x, float[100] h) => (next) { next = Add(x, h) }"
    session = graphkiln.load(parse(text), device=device).session({"next": "h"})
    source, x = producer(device, "100"), abs(normal(100))
    session.run({"x": source.run({"x": x}, on_device=True)["y"]})
    source.run({"x": 2 * x}, on_device=True)  # into the same memory
    assert_close(session.state["h"], x, 0)


def test_a_result_is_reused_only_after_its_borrower_s_work(device, counters):
    model = producer(device)
    there = model.run({"x": normal(3, 64)}, on_device=True)
    counters.drains = 0
    del there
    assert counters.drains == 1


def test_a_lazy_sign_of_pytorch_is_resolved(device, monkeypatch):
    source, x = producer(device), abs(normal(3, 64))
    raw, meant = (source.run({"x": array}, on_device=True)["y"] for array in (x, 2 * x))

    class Lazy:
        __dlpack__, __dlpack_device__ = raw.__dlpack__, raw.__dlpack_device__
        detach = resolve_conj = lambda self: self

        def resolve_neg(self):
            return meant

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Lazy))
    assert_close(source.run({"x": Lazy()})["y"], 2 * x, 0)
