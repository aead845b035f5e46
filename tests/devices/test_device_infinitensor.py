"""The runtimes that InfiniTensor's master branch names after their vendors."""

import math

import pytest
import stand_ins
from harness import assert_close, normal, parse

import graphkiln
from graphkiln.compat.infinitensor import runtimes
from pyinfinitensor.onnx import OnnxStub, backend


@pytest.fixture
def built_for(equip, monkeypatch):
    def apply(kind):
        equip(only=["Add", "Relu"])
        monkeypatch.setenv("HIDDEN_KINDS", kind)
        monkeypatch.setattr(runtimes, "infini_devices", runtimes.infini_devices.__wrapped__)

    return apply


def run(runtime):
    stub = OnnxStub(parse("g (float[5] x) => (y) { a = Relu(x)  y = Add(a, x) }"), runtime)
    for seed in range(3):
        x = normal(5, seed=seed)
        stub.inputs["x"].copyin_numpy(x)
        stub.run_with_cudagraph()
        assert_close(stub.outputs["y"].copyout_numpy(), x.clip(0) + x)
    return stub


@pytest.mark.parametrize(
    ("kind", "factory", "name"),
    [
        ("nvidia", "cuda_runtime", "CudaRuntime"),
        ("cambricon", "bang_runtime", "BangRuntime"),
        ("ascend", "ascend_runtime", "ASCENDRuntime"),
        ("kunlun", "kunlun_runtime", "KUNLUNRuntime"),
    ],
)
def test_a_build_has_the_runtimes_of_its_devices(kind, factory, name, built_for):
    built_for(kind)
    assert {name for name in runtimes.VENDORS if hasattr(backend, name)} == {factory, name}
    first = getattr(backend, factory)()
    assert isinstance(first, getattr(backend, name)) and isinstance(first, backend.Runtime)
    run(first)
    run(getattr(backend, name)(device=1))
    assert stand_ins.opened[-2:] == [f"{kind}:0", f"{kind}:1"]


def test_cuda_graphs(built_for, counters):
    built_for("nvidia")
    runtime = backend.cuda_runtime(device=0, cuda_graph_cache_capacity=2)
    counters.replays = 0
    stub = run(runtime)
    stub.handler.run_with_cudagraph()
    assert counters.replays == 2
    assert (runtime.cuda_graph_capture_count(), runtime.cuda_graph_cache_size()) == (1, 1)
    runtime.clear_cuda_graph_cache()
    assert runtime.cuda_graph_cache_size() == 0
    with pytest.raises(graphkiln.Error, match="not positive"):
        backend.CudaRuntime(0, 0)


def test_what_the_device_lacks_runs_on_the_cpu_with_a_warning(built_for):
    built_for("nvidia")
    model = parse("g (float[2] x) => (y) { a = Relu(x)  [wave] y = Sin(a) }")
    stub = OnnxStub(model, backend.cuda_runtime())
    stub.inputs["x"].copyin_float([-1, 1])
    with pytest.warns(UserWarning, match='CPU runs 1 of 2 nodes.*\n  Sin "wave": it needs'):
        stub.run()
    assert stub.outputs["y"].copyout_float() == pytest.approx([0, math.sin(1)])


def test_a_build_without_the_device_says_so(built_for):
    built_for("ascend")
    with pytest.raises(AttributeError, match=r"cuda_runtime only when .* 'nvidia'"):
        backend.cuda_runtime()
    run(backend.intelcpu_runtime())
