"""A copy of the package, whose surroundings change after it was built."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from miniatures import compile_library, configure

import graphkiln
from graphkiln import _core

LOAD = """
import ctypes, graphkiln
from graphkiln.toolchain.installation import checked_plugin
try:
    plugin = checked_plugin()
    for path in (*plugin.libraries, plugin.path):
        library = ctypes.CDLL(path)
    print(plugin.modules, library.answer())
except graphkiln.UnsupportedError as error:
    print(error)
"""


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "site" / "graphkiln"
    built = shutil.ignore_patterns("*.so", "build.json")
    shutil.copytree(Path(graphkiln.__file__).parent, folder, ignore=built)
    (folder / Path(_core.__file__).name).symlink_to(_core.__file__)
    return folder


def python(package, *words, path=(), **variables):
    # Without `site`, an editable install cannot redirect the import to the checkout.
    folders = os.pathsep.join(map(str, [package.parent, *path, *sys.path]))
    environment = os.environ | {"PYTHONPATH": folders} | {k: str(v) for k, v in variables.items()}
    words = [sys.executable, "-S", *words]
    return subprocess.run(words, env=environment, capture_output=True, text=True)


@pytest.fixture
def load(make, package, tmp_path):
    """Installs a plugin, built against a prefix that holds both libraries, and tries to load it."""
    prefix = tmp_path / "prefix"
    shutil.copytree(make.infiniops(aten=True), prefix)
    shutil.copytree(make.infinirt(), prefix, dirs_exist_ok=True)
    run = configure(f"INFINIOPS_ROOT={prefix}", "--write", package, path=[make.torch()])
    assert run.returncode == 0, run.stderr
    source = 'extern "C" int answer() { return 42; }'
    compile_library(package / "libgraphkiln_infini.so", source, prefix / "lib64/libinfiniops.so")

    def attempt(torch=None, **variables):
        run = python(package, "-c", LOAD, path=[torch or make.torch(), tmp_path], **variables)
        assert run.returncode == 0, run.stderr
        return run.stdout.strip()

    return attempt


def test_the_prefix_may_move(load, tmp_path):
    assert load() == "['torch'] 42"
    moved = (tmp_path / "prefix").rename(tmp_path / "moved")
    assert "(recorded by the build) has no lib/libinfiniops.so" in load()
    assert load(INFINIOPS_ROOT=moved) == "['torch'] 42"


def test_a_swapped_infinirt(load, make):
    assert "has ABI 0, but PyTorch" in load(INFINIRT_ROOT=make.infinirt(abi=0))
    assert "has the older TensorView layout" in load(INFINIRT_ROOT=make.infinirt(old=True))
    old_pair = {
        "INFINIRT_ROOT": make.infinirt(old=True),
        "INFINIOPS_ROOT": make.infiniops(old=True),
    }
    assert "the plugin was built for the newer" in load(**old_pair)


def test_a_changed_pytorch(load, make):
    message = load(make.torch("2.14.1"))
    assert "built with PyTorch 2.13.0" in message and "now has 2.14.1" in message
    assert "Remedy: install torch==2.13.0" in message


def test_provider_modules_are_chosen_at_run_time(load, tmp_path):
    assert "No module named 'torch_kiln'" in load(INFINIOPS_PROVIDER_MODULES="torch_kiln")
    (tmp_path / "torch_kiln.py").write_text("import sys; assert 'torch' in sys.modules")
    assert load(INFINIOPS_PROVIDER_MODULES="torch_kiln") == "['torch', 'torch_kiln'] 42"


def test_a_cpu_only_install_says_how_to_rebuild(package):
    assert "-C cmake.define.INFINI=ON" in python(package, "-c", LOAD).stdout


def test_doctor_passes_a_healthy_cpu_only_install(package):
    assert configure("--write", package).returncode == 0
    run = python(package, "-m", "graphkiln", "doctor", "--json")
    report = json.loads(run.stdout)
    assert run.returncode == 0 and report["healthy"] and report["devices"] == ["cpu"]
    assert report["build"]["options"]["INFINI"] == "OFF"
    assert report["cpu"]["kernels"] == _core.instruction_set()
    trials = [finding["message"] for finding in report["findings"] if finding["check"] == "cpu"]
    assert len(trials) == 2 and all("from NumPy" in message for message in trials)


def test_doctor_explains_an_extension_with_the_wrong_tag(package):
    right = Path(_core.__file__).name
    (package / right).rename(package / "_core.cpython-38-x86_64-linux-gnu.so")
    run = python(package, "-m", "graphkiln", "doctor")
    assert run.returncode == 1 and run.stderr == ""
    assert "extension is _core.cpython-38-x86_64-linux-gnu.so, but" in run.stdout
    assert f"loads {right}" in run.stdout
    for words in (["-c", "import graphkiln; graphkiln.load"], ["-m", "graphkiln", "run", "m.onnx"]):
        assert "`graphkiln doctor`" in python(package, *words).stderr
