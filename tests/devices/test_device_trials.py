"""Opening a device, and the trials that keep faulty operators out of this process."""

import re
import shutil
import sys
from pathlib import Path

import hidden
import hidden_operators
import ml_dtypes
import numpy as np
import pytest
from harness import normal, single
from on_device import agree

import graphkiln
from graphkiln.devices import meanings, survey, trials


def division():
    return single("Div", normal(5), normal(5, seed=1))


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("abort", "crashed (SIGABRT)"),
        ("wrong", "gave a wrong result"),
        ("error", "failed (the kernel is broken)"),
    ],
)
def test_a_faulty_operator_is_refused_with_its_fault(fault, told, device, equip):
    equip(only=["Div", "Relu", "Tanh"], faults={"Div:0": fault})
    with pytest.raises(graphkiln.UnsupportedError, match=re.escape(f"Div (float32), which {told}")):
        graphkiln.load(division()[0], device=device)
    agree(*single("Tanh", normal(5)), device)


def test_a_faulty_operator_is_worked_around(device, equip):
    equip(only=["Div", "Mul", "Reciprocal"], faults={"Div:0": "abort"})
    agree(*division(), device)
    assert set(hidden_operators.launched) == {("Reciprocal", 0), ("Mul", 0)}


def test_the_best_slot_that_works_is_used(device, equip):
    equip(only=["Div"], slots={"Div": [0, 2, 8]}, faults={"Div:0": "wrong"})
    agree(*division(), device)
    assert set(hidden_operators.launched) == {("Div", 2)}


def test_the_cpu_prefers_aten_and_an_accelerator_its_own_kernel():
    findings = [survey.Finding("Gemm", "float32", "float32", slot, "") for slot in (0, 2)]
    assert [row[3] for row in survey.ranked_slots(findings, "cpu")] == [2, 0]
    assert [row[3] for row in survey.ranked_slots(findings, "nvidia")] == [0, 2]


def test_findings_are_remembered_until_a_file_changes(
    device, equip, hidden_library, tmp_path, monkeypatch
):
    equip(only=["Div"])
    children = []
    run = survey._run_trials
    monkeypatch.setattr(survey, "_run_trials", lambda r: children.append(r) or run(r))
    agree(*division(), device)
    agree(*division(), device)
    assert len(children) == 1

    (record,) = tmp_path.glob("graphkiln/trials/*")
    record.write_text("[[")
    agree(*division(), device)
    assert len(children) == 2

    Path(hidden_library).touch()
    agree(*division(), device)
    assert len(children) == 3


def test_findings_are_remembered_until_the_driver_changes(
    device, equip, hidden_library, tmp_path, monkeypatch
):
    driver = tmp_path / "libdriver.so"
    for version in "12":
        shutil.copy(hidden_library, f"{driver}.{version}")
    driver.symlink_to(f"{driver}.1")
    equip(only=["Div"], driver=str(driver))
    children = []
    run = survey._run_trials
    monkeypatch.setattr(survey, "_run_trials", lambda r: children.append(r) or run(r))

    def trial_runs():
        survey.findings_for(graphkiln.devices.installed_plugin(), device, 0)
        return len(children)

    assert [trial_runs(), trial_runs()] == [1, 1]
    driver.resolve().unlink()
    driver.unlink()
    driver.symlink_to(f"{driver}.2")
    assert [trial_runs(), trial_runs()] == [2, 2]
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert trial_runs() == 3


def test_a_path_object_in_sys_path_is_no_error(device, equip, tmp_path, monkeypatch):
    equip(only=["Div"])
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    agree(*division(), device)


def test_trials_that_cannot_start_are_an_error(device, equip, tmp_path, monkeypatch):
    equip(only=["Div"])
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    with pytest.raises(graphkiln.ResourceError, match=r"cannot run its trials.*absent"):
        graphkiln.load(division()[0], device=device)


def test_an_unwritable_cache_is_no_error(device, equip, tmp_path):
    equip(only=["Div"])
    (tmp_path / "graphkiln").touch()
    agree(*division(), device)


def test_a_wrong_addition_means_mismatched_libraries(device, equip):
    equip(only=["Add", "Div"], faults={"Add:0": "wrong"})
    with pytest.raises(graphkiln.ResourceError, match="built against another InfiniRT"):
        graphkiln.load(division()[0], device=device)


def test_a_device_that_does_not_open(device, equip):
    equip(absent=True)
    with pytest.raises(graphkiln.ResourceError, match='device "hidden": no driver is loaded'):
        graphkiln.load(division()[0], device=device)


@pytest.mark.parametrize(
    ("options", "error", "told"),
    [
        ({"device": "ascend:1"}, graphkiln.UnsupportedError, 'has "cpu", "hidden"'),
        ({"device": "hidden:3"}, graphkiln.ResourceError, "no such device"),
        ({"device": "hidden:-1"}, graphkiln.InputError, "named like"),
        ({"device": "cpu:0"}, graphkiln.InputError, "named like"),
        ({"device": 0}, graphkiln.InputError, "named like"),
        ({"device": "hidden", "fallback": "nvidia"}, graphkiln.InputError, "fallback must be"),
    ],
)
def test_bad_requests(options, error, told, device):
    with pytest.raises(error, match=told):
        graphkiln.load(division()[0], **options)


def test_a_plugin_of_another_version_is_refused(tmp_path):
    plugin = graphkiln.devices.Plugin(hidden.build(tmp_path, version_skew=1))
    with pytest.raises(graphkiln.UnsupportedError, match="interface version 3"):
        plugin.load()


def test_the_plugin_and_the_trials_list_the_same_operators():
    root = Path(__file__).parents[2]
    cmake = (root / "cpp/backends/infini/CMakeLists.txt").read_text()
    built = set(re.search(r"set\(used_operators([^)]*)\)", cmake)[1].split())
    assert built == set(meanings.MEANINGS) == {trial.name for trial in trials.all_trials()}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_attention_rounds_its_weights_only_if_the_precision_allows(dtype, stand_in):
    inputs = (normal(1, 2, 16, 8, seed=i).astype(dtype) for i in range(3))
    model, feeds = single("Attention", *inputs, opset=23)
    expected = graphkiln.load(model).run(feeds)["y0"]

    def share_that_differs(**options):
        loaded = graphkiln.load(model, device=stand_in("nvidia+aten"), **options)
        return np.mean(loaded.run(feeds)["y0"] != expected)

    assert share_that_differs() < 0.02
    assert share_that_differs(precision="16-bit") > 0.1


def test_an_operator_that_overflows_early_is_worked_around(stand_in):
    agree(*single("HardSwish", np.float32([3e38, 1])), stand_in("nvidia+aten"))
