"""Choosing among routes and slots by time, reduced precision, and what a prefix must contain."""

import json
import pickle
import re
from pathlib import Path

import hidden_operators
import numpy as np
import onnx
import pytest
from harness import assert_close, normal, single
from on_device import agree
from test_device_layers import decoder_layer

import graphkiln
import graphkiln.cli
import graphkiln.search
from graphkiln.devices import allowlist, meanings
from graphkiln.reports import timing


def launched():
    return {name for name, _ in hidden_operators.launched}


def product():
    return single("MatMul", normal(64, 128), normal(128, 64))


def test_the_fastest_slot_is_timed_once_and_remembered(device, equip, tmp_path):
    equip(only=["Gemm"], slots={"Gemm": [0, 2]}, faults={"Gemm:0": "slow"})
    model, feeds = product()
    agree(model, feeds, device)
    assert hidden_operators.launched[-3:] == [("Gemm", 2)] * 3
    hidden_operators.launched.clear()
    agree(*single("MatMul", normal(70, 130), normal(130, 70)), device)
    assert hidden_operators.launched == [("Gemm", 2)] * 3

    (file,) = tmp_path.glob("graphkiln/routes/*")
    file.write_text(re.sub(r"\t\d+", "\t99\n\0junk", file.read_text()))
    agree(model, feeds, device)
    assert hidden_operators.launched[-3:] == [("Gemm", 2)] * 3


def test_the_fastest_route_is_taken(device, equip):
    equip(only=["ThnnConv2d", "Convolution"], faults={"ThnnConv2d:0": "slow"})
    agree(*single("Conv", normal(1, 16, 16, 16), normal(16, 16, 3, 3)), device)
    assert hidden_operators.launched[-3:] == [("Convolution", 0)] * 3


def test_tuning_times_small_calls_too(device, equip):
    equip(only=["Relu"], slots={"Relu": [0, 8]}, faults={"Relu:0": "slow"})
    source, feeds = single("Relu", normal(5))
    model = agree(source, feeds, device)
    assert set(hidden_operators.launched) == {("Relu", 0)}
    tuned, report = graphkiln.search.tune(model, feeds, budget=5)
    assert "faster" in str(report) and report.speedup > 1
    hidden_operators.launched.clear()
    for each in (tuned, graphkiln.load(source, device)):
        each.run(feeds)
    assert set(hidden_operators.launched) == {("Relu", 8)}


def test_a_profile_counts_the_operations_of_products(device):
    model, feeds = product()
    steps = timing.steps_of(graphkiln.load(model, device), feeds)
    assert sum(step.flops for step in steps) == 2 * 64 * 128 * 64


def test_tf32_is_refused_unless_it_is_allowed(stand_in):
    (model, feeds), device = product(), stand_in("nvidia")
    with pytest.raises(graphkiln.UnsupportedError, match=r'lost precision.*precision="16-bit"'):
        graphkiln.load(model, device)
    allowed = agree(model, feeds, device, 2e-3, precision="16-bit")
    assert_close(pickle.loads(pickle.dumps(allowed)).run(feeds)["y0"], allowed.run(feeds)["y0"], 0)
    with pytest.raises(graphkiln.InputError, match="precision must be"):
        graphkiln.load(model, device, precision="tf32")


@pytest.mark.parametrize("vendor", ["nvidia", "ascend", "cambricon"])
def test_accelerators_compute_exactly_with_what_they_have(vendor, stand_in):
    device = stand_in(f"{vendor}+aten")
    agree(*product(), device)
    agree(*decoder_layer("float32"), device)
    agree(*single("QuantizeLinear", normal(9), np.float32(0.02), np.int8(3)), device)
    agree(*single("Div", np.int32([7, -7]), np.int32([2, -1])), device)
    agree(*single("Cast", np.float32([-0.0, 1e-3, 2.7]), to=10), device, 0)
    agree(*single("Conv", normal(1, 4, 6, 6), normal(4, 4, 3, 3)), device)
    assert "Convolution" not in launched()


def test_inspect_lists_enough_operators_to_run_a_model(device, equip, tmp_path, capsys):
    model, feeds = decoder_layer("float32")
    onnx.save(model, tmp_path / "model.onnx")
    graphkiln.cli.main(["inspect", str(tmp_path / "model.onnx"), "--allowlist", "--json"])
    options = json.loads(capsys.readouterr().out)["allowlist"]
    assert {"rms_norm", "scaled_dot_product_attention"} <= set(options["INFINI_OPS_OPS"])
    assert {"addmm", "mul_"} <= set(options["INFINI_OPS_TORCH_OPS"])
    assert "thnn_conv2d" not in options["INFINI_OPS_OPS"]
    equip(only=[name.title().replace("_", "") for name in options["INFINI_OPS_OPS"]])
    agree(model, feeds, device)


def test_the_manual_has_the_whole_allowlist():
    manual = (Path(__file__).parents[2] / "docs/devices.md").read_text()
    for option, names in allowlist.build_options(meanings.MEANINGS).items():
        listed = re.search(rf'{option}="([^"]*)"', manual)[1]
        assert re.findall(r"\w+", listed) == names
