import os
import re
import subprocess
import sys
import tomllib

import pytest
from miniatures import ROOT

from graphkiln.toolchain.options import OPTIONS, OptionError, Setting, resolve, split_words


@pytest.fixture
def profiles(tmp_path):
    path = tmp_path / "profiles.toml"
    path.write_text(
        '[lab]\nTYPE = "Debug"\nUSE_PROTOBUF = true\nINFINIOPS_CXX11_ABI = 0\n'
        'PROVIDER_MODULES = ["torch_a", "torch_b"]\n[slip]\nINFNI = true\n',
        "utf-8-sig",  # as Notepad may save it
    )
    return str(path)


def test_precedence(profiles):
    profile = {"GRAPHKILN_PROFILE": "lab", "GRAPHKILN_PROFILE_FILE": profiles}
    environment = profile | {"GRAPHKILN_TYPE": "relwithdebinfo"}
    assert resolve({}, {})["TYPE"] == Setting("Release", "default")
    assert resolve({}, profile)["TYPE"] == Setting("Debug", "profile lab")
    assert resolve({}, environment)["TYPE"].value == "RelWithDebInfo"
    assert resolve({"TYPE": "Release"}, environment)["TYPE"] == Setting("Release", "command line")
    assert resolve({"TYPE": ""}, environment)["TYPE"] == Setting("Release", "default")


def test_a_prefix_turns_the_plugin_on_and_its_absence_is_announced(make):
    roots = {"INFINIOPS_ROOT": str(make.infiniops()), "INFINIRT_ROOT": str(make.infinirt())}
    assert resolve({}, roots).is_on("INFINI") and not resolve({}, roots).notices()
    for settings in (resolve({}, {}), resolve({"INFINI": "no"}, roots)):
        assert "CPU only" in settings.notices()[0]


def test_the_interpreter_stays_in_its_environment(tmp_path):
    (tmp_path / "python").symlink_to(sys.executable)
    assert resolve({"PYTHON": f"{tmp_path}/python"}, {})["PYTHON"].value == f"{tmp_path}/python"


@pytest.mark.parametrize(
    ("given", "environment", "message"),
    [
        ({"INFNI": "ON"}, {}, "Did you mean INFINI?"),
        ({"infiniops_root": "."}, {}, "Did you mean INFINIOPS_ROOT?"),
        ({"INFINI_RT_ROOT": "."}, {}, "Did you mean INFINIRT_ROOT?"),
        ({"WITH_CUDA": "ON"}, {}, "There are INFINI, "),
        ({}, {"INFINOPS_ROOT": "."}, "Did you mean INFINIOPS_ROOT?"),
        ({}, {"GRAPHKILN_INFINI": "ON"}, "Did you mean INFINI?"),
        ({}, {"GRAPHKILN_BACKTRAC": "ON"}, "Did you mean GRAPHKILN_BACKTRACE?"),
        ({"PROFILE": "slip"}, {}, "INFNI (profile slip) is not an option"),
        ({"PROFILE": "home"}, {}, "it has lab, slip"),
        ({"PROFILE": "lab", "PROFILE_FILE": "absent.toml"}, {}, "cannot read the profile"),
        ({"INFINI": "maybe"}, {}, "should be ON or OFF"),
        ({}, {"GRAPHKILN_TYPE": "Fast"}, "(environment variable GRAPHKILN_TYPE) should be Release"),
        ({"INFINIOPS_CXX11_ABI": "2"}, {}, "should be 0 or 1"),
        ({"PYTHON": "no-such-python"}, {}, "should be an executable Python"),
        ({"PROVIDER_MODULES": "torch-npu"}, {}, "should be Python module names"),
        ({"INFINIOPS_PROVIDER_LIBRARY_DIRS": "absent"}, {}, "should be existing folders"),
        ({"INFINI": "ON"}, {}, "INFINI=ON needs INFINIOPS_ROOT"),
        ({"INFINIOPS_ROOT": "absent"}, {}, "has no lib/libinfiniops.so"),
    ],
)
def test_mistakes_fail_at_once(given, environment, message, profiles):
    with pytest.raises(OptionError, match=re.escape(message)):
        resolve({"PROFILE_FILE": profiles} | given, environment)


def test_other_programs_variables_are_left_alone():
    lower_stack = ("INFINI_ROOT", "INFINI_RT_ROOT", "INFINI_OPS_TRACE_CALLS")
    names = (*lower_stack, "INFOPATH", "TYPE", "PYTHON")
    assert resolve({}, dict.fromkeys(names, "1")) == resolve({}, {})


def test_options_are_told_from_other_words():
    words = ["TYPE=Debug", "-k", "n=3", "--rounds=2", "infini=on", "tests/a.py::t[X=1]"]
    given, others = split_words(words)
    assert given == {"TYPE": "Debug", "infini": "on"}
    assert others == ["-k", "n=3", "--rounds=2", "tests/a.py::t[X=1]"]


def run_module(*words, **variables):
    run = subprocess.run(
        [sys.executable, "-m", *map(str, words)],
        cwd=ROOT,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return run.returncode, run.stdout


def test_through_nox(profiles):
    words = ("nox", "-s", "options", "--", "PROFILE=lab", f"PROFILE_FILE={profiles}", "TEST=1")
    status, out = run_module(*words, GRAPHKILN_BACKTRACE="yes")
    rows = {" ".join(line.split()) for line in out.splitlines()}
    assert status == 0 and "USE_PROTOBUF has no effect" in out
    assert rows >= {
        "TEST ON command line",
        "BACKTRACE ON environment variable GRAPHKILN_BACKTRACE",
        "PROVIDER_MODULES torch_a;torch_b profile lab",
    }


@pytest.mark.parametrize(
    ("session", "word", "message"),
    [
        ("build", "INFNI=ON", "Did you mean INFINI?"),
        ("wheel", "INFINI=ON", "needs INFINIOPS_ROOT"),
        ("test-infini", "INFINI=OFF", "needs the prefixes"),
    ],
)
def test_nox_refuses_before_building(session, word, message):
    status, out = run_module("nox", "-s", session, "--", word)
    assert status != 0 and message in out


def pip(folder, *definitions, **variables):
    """Configures as an install does, but compiles nothing."""
    words = ["pip", "wheel", ".", "--no-deps", "--no-build-isolation", "--no-index", "-w", folder]
    words += [f"-Cbuild-dir={folder}", "-Cbuild.targets=edit_cache", "-Cinstall.components=none"]
    return run_module(*words, *(f"-Ccmake.define.{word}" for word in definitions), **variables)


def test_through_pip(tmp_path, profiles):
    status, out = pip(tmp_path, "INFNI=ON")
    assert status != 0 and "Did you mean INFINI?" in out

    words = ("PROFILE=lab", "INFINIOPS_PROVIDER_MODULES=a;b")
    status, out = pip(tmp_path, *words, GRAPHKILN_PROFILE_FILE=profiles, INFINIOPS_CXX11_ABI="1")
    assert status == 0, out
    resolved = (tmp_path / "resolved.cmake").read_text()
    assert "set(INFINIOPS_PROVIDER_MODULES [==[a;b]==])" in resolved
    assert "set(INFINIOPS_CXX11_ABI [==[1]==])" in resolved
    assert " -g " in (tmp_path / "compile_commands.json").read_text()


def test_pip_stops_at_a_mismatch(tmp_path, make):
    roots = (f"INFINIOPS_ROOT={make.infiniops()}", f"INFINIRT_ROOT:PATH={make.infinirt(abi=0)}")
    status, out = pip(tmp_path, *roots)
    assert status != 0 and "rebuild InfiniRT with -D_GLIBCXX_USE_CXX11_ABI=1" in out


def test_the_manual_agrees_with_the_table_and_the_manifest():
    manual = (ROOT / "docs" / "install.md").read_text()
    for option in OPTIONS.values():
        row = f"| `{option.name}` | `{option.variable}` | {option.default} | {option.help} |"
        assert row in manual
    manifest = tomllib.loads((ROOT / "third_party" / "manifest.toml").read_text())
    for name in ("InfiniRT", "InfiniOps"):
        assert "| [{}]({url}) | `{commit}` |".format(name, **manifest[name]) in manual
    for key in ("python", "torch"):
        assert f"| {', '.join(manifest[key])} |" in manual
