import json
import shutil
import sys
import sysconfig

import pytest
from miniatures import compile_library, configure


def check(infiniops, infinirt, *definitions, path=()):
    roots = (f"INFINIOPS_ROOT={infiniops}", f"INFINIRT_ROOT={infinirt}")
    return configure(*roots, *definitions, path=path)


def assert_one_failure(run, name, *phrases):
    failure, remedy = run.stderr.splitlines()
    assert run.returncode == 1 and failure.startswith(f"failed {name}: ") and "Remedy" in remedy
    for phrase in phrases:
        assert str(phrase) in run.stderr


def test_a_matching_stack_passes_and_is_recorded(make, tmp_path):
    run = check(
        make.infiniops(aten=True), make.infinirt(), "--write", tmp_path, path=[make.torch()]
    )
    assert run.returncode == 0, run.stderr
    record = json.loads((tmp_path / "build.json").read_text())
    assert (record["torch"], record["cxx11_abi"]) == ("2.13.0", 1)
    assert "set(INFINIOPS_CXX11_ABI [==[1]==])" in (tmp_path / "resolved.cmake").read_text()


def test_an_unverified_pytorch_is_only_a_note(make):
    run = check(make.infiniops(aten=True), make.infinirt(), path=[make.torch("2.130.0")])
    assert run.returncode == 0 and "PyTorch 2.130.0 is not one we have verified" in run.stdout


def test_infinirt_of_the_other_cxx11_abi(make):
    run = check(make.infiniops(), make.infinirt(abi=0))
    assert_one_failure(run, "C++11 ABI", make.infinirt(abi=0), "has ABI 0, but InfiniOps")


def test_pytorch_of_the_other_cxx11_abi(make):
    run = check(make.infiniops(aten=True), make.infinirt(), path=[make.torch(abi=0)])
    assert run.stderr.count("has ABI 1, but PyTorch 2.13.0 has ABI 0") == 2


def test_a_wrongly_chosen_cxx11_abi(make):
    run = check(make.infiniops(), make.infinirt(), "INFINIOPS_CXX11_ABI=0")
    assert_one_failure(run, "C++11 ABI", "set it to 1")


def test_infinirt_from_before_the_layout_change(make):
    run = check(make.infiniops(), make.infinirt(old=True))
    assert_one_failure(run, "InfiniRT layout", "built for the newer", "has the older")


def test_infiniops_from_before_the_layout_change(make):
    # PyTorch's own SmallVector must not make it look new.
    infiniops, path = make.infiniops(old=True, aten=True), [make.torch()]
    assert check(infiniops, make.infinirt(old=True), path=path).returncode == 0
    assert "built for the older" in check(infiniops, make.infinirt(), path=path).stderr


def test_an_unresolved_symbol_is_demangled(make):
    run = check(make.infiniops(aten=True), make.infinirt(), path=[make.torch(parameter="long")])
    assert_one_failure(run, "linking", "c10::SmallVector::grow(int)")


def test_a_vendor_library_is_found_through_the_option(make, tmp_path):
    vendor = compile_library(tmp_path / "libvendor.so", "")
    stack = (make.infiniops(flags=(vendor,)), make.infinirt())
    assert_one_failure(check(*stack), "linking", "needs libvendor.so")
    assert check(*stack, f"INFINIOPS_PROVIDER_LIBRARY_DIRS={tmp_path}").returncode == 0


def test_a_libstdcxx_older_than_infiniops_needs(make, tmp_path):
    (tmp_path / "versions").write_text("GLIBCXX_3.4.99 { global: *; };")
    script = f"-Wl,--version-script={tmp_path / 'versions'}"
    newer = compile_library(tmp_path / "libstdc++.so.6", "void future() {}", script)
    infiniops = make.infiniops(extra="void future(); void Use() { future(); }", flags=(newer,))
    run = check(infiniops, make.infinirt())
    assert run.returncode == 1 and "needs GLIBCXX_3.4.99, but the libstdc++.so.6" in run.stderr
    assert "stops at GLIBCXX_3.4." in run.stderr


def test_a_provider_that_loads_another_infinirt(make, tmp_path):
    other = shutil.copy(make.infinirt() / "lib" / "libinfinirt.so", tmp_path)
    (tmp_path / "torch_kiln.py").write_text(f"import ctypes; ctypes.CDLL({other!r})")
    path = [make.torch(), tmp_path]
    run = check(make.infiniops(), make.infinirt(), "PROVIDER_MODULES=torch_kiln", path=path)
    assert_one_failure(run, "runtime copies", other, make.infinirt())


def test_a_missing_provider_module(make):
    run = check(make.infiniops(), make.infinirt(), "PROVIDER_MODULES=absent", path=[make.torch()])
    assert_one_failure(run, "provider modules", "No module named 'absent'", sys.executable)


def test_a_provider_that_ends_the_interpreter(make, tmp_path):
    (tmp_path / "torch_kiln.py").write_text("import os; os._exit(7)")
    path = [make.torch(), tmp_path]
    run = check(make.infiniops(), make.infinirt(), "PROVIDER_MODULES=torch_kiln", path=path)
    assert run.returncode == 1 and "status 7 while importing numpy, torch, torch_kiln" in run.stderr


def test_build_isolation_does_not_hide_or_supply_pytorch(make, tmp_path):
    isolated = tmp_path / "pip-build-env-1"
    shutil.copytree(make.torch("1.0"), isolated)
    run = check(make.infiniops(aten=True), make.infinirt(), path=[isolated])
    assert "PyTorch" in run.stdout + run.stderr and "PyTorch: 1.0" not in run.stdout


def test_a_missing_pytorch(make, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('gone')")
    run = check(make.infiniops(aten=True), make.infinirt(), path=[tmp_path])
    assert_one_failure(run, "PyTorch", "gone", "set PYTHON")


@pytest.fixture
def infinirt_bytes(make, tmp_path):
    (tmp_path / "lib").mkdir()
    return (make.infinirt() / "lib" / "libinfinirt.so").read_bytes()


def test_a_library_for_another_machine(make, tmp_path, infinirt_bytes):
    risc_v = (243).to_bytes(2, sys.byteorder)
    (tmp_path / "lib/libinfinirt.so").write_bytes(
        infinirt_bytes[:18] + risc_v + infinirt_bytes[20:]
    )
    assert_one_failure(check(make.infiniops(), tmp_path), "architecture", "is for RISC-V")


def test_a_truncated_library(make, tmp_path, infinirt_bytes):
    (tmp_path / "lib/libinfinirt.so").write_bytes(infinirt_bytes[:2000])
    run = check(make.infiniops(), tmp_path)
    assert run.returncode == 1 and "is not a readable shared library" in run.stderr
    assert "Traceback" not in run.stderr


def test_a_target_interpreter_with_another_tag(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sysconfig; sysconfig.get_config_vars()['EXT_SUFFIX'] = '.cpython-399-other.so'"
    )
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    run = configure(f"PYTHON={python}")
    assert_one_failure(run, "Python", "cpython-399", sysconfig.get_config_var("EXT_SUFFIX"))
