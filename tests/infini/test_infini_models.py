"""Whole models on the real InfiniRT and InfiniOps."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from harness import normal, parse
from on_device import agree

import graphkiln
import graphkiln.devices

TRACE = "[INFINI_OPS_TRACE_CALLS] "


def network():
    text = "g (float[n, 8] x) => (y) { p = MatMul(x, w) q = Add(p, b) y = Relu(q) }"
    return parse(text, w=normal(8, 5), b=normal(5))


def test_a_small_network_runs_on_any_prefix(device):
    graphkiln.load(network(), device=device)  # not to be skipped
    agree(network(), {"x": normal(3, 8)}, device)


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "minilm", "bert"])
def test_models_run_wholly_on_the_device(name, device):
    pytest.importorskip("transformers", reason="it exports the models")
    import suite

    path, inputs = suite.obtain(name)
    model = agree(path, dict(np.load(inputs)), device, tolerance=1e-4)
    assert {placement.device for placement in model.placement} == {device}


def test_infiniops_traces_every_run(device, tmp_path):
    onnx.save(network(), tmp_path / "model.onnx")
    program = f"""import graphkiln, numpy
model = graphkiln.load("model.onnx", device="{device}")
for _ in range(3): model.run({{"x": numpy.ones((2, 8), "float32")}})"""
    environment = os.environ | {"INFINI_OPS_TRACE_CALLS": "1"}
    command = [sys.executable, "-c", program]
    child = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    lines = [line.removeprefix(TRACE) for line in child.stderr.splitlines() if TRACE in line]
    names = [json.loads(line)["operator_name"] for line in lines]
    assert names in (["Addmm", "Relu"] * 3, ["Linear", "Relu"] * 3, ["Gemm", "Add", "Relu"] * 3)


def test_each_accelerator_runs_or_says_why_not():
    kinds = graphkiln.devices.installed_plugin().load().kinds.decode().split()
    for kind in set(kinds) - {"cpu"}:
        try:
            agree(network(), {"x": normal(3, 8)}, kind)
        except graphkiln.ResourceError as error:
            assert f"InfiniRT finds no {kind} device" in str(error)
    with pytest.raises(graphkiln.UnsupportedError, match="there is no device"):
        graphkiln.load(network(), device="abacus")
    with pytest.raises(graphkiln.ResourceError, match="there is no cpu:1"):
        graphkiln.load(network(), device="infini:cpu:1")
