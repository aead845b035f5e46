"""A kill or a full disk during any save leaves the earlier file or set whole."""

import errno
import itertools
import os
import resource
import shutil
import signal
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from harness import normal, parse

import graphkiln
from graphkiln import cli
from graphkiln.custom import __main__ as glue_command
from graphkiln.export import standard
from graphkiln.reports import timing
from graphkiln.search.cache import TuningCache

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")

# Each writes into the folder "out", and gives the command's exit status.
COMMANDS = {
    "kiln": "compile {} -o out/m.kiln",
    "onnx": "optimize {} -o out/m.onnx",
    "onnx and data": "optimize {} -o out/m.onnx",
    "shards": "shard {} -n 2 -o out/shards",
    "npz": "run {} -o out/y.npz",
    "npy": "run {} -o out/y.npy",
    "html": "inspect {} --html out/report.html",
    "trace": "profile {} --trace out/trace.json",
}


def save(kind, version):
    if kind == "tuning":
        return TuningCache("cpu", 1, Path("out")).put("product", {"block_rows": 12 << version})
    if kind == "header":
        with mock.patch("sys.argv", ["", "--glue", f"{version}.txt", "out/glue.h"]):
            try:
                return glue_command.main()
            except SystemExit:
                return 1
    return cli.main(COMMANDS[kind].format(f"{version}.onnx").split())


def contents():
    """Drafts are hidden."""
    files = (path for path in Path("out").rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if "/." not in str(path)}


@pytest.fixture
def kind(request, tmp_path, monkeypatch):
    """Has saved the first of two models."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "measure_peak", lambda *_: timing.Peak(1, 1))
    if request.param == "onnx and data":
        monkeypatch.setattr(standard, "LARGEST_INLINE_WEIGHTS", 0)
    for version in (0, 1):
        text = "g (float[4, 64] x) => (y) { y = MatMul(x, w) }"
        onnx.save(parse(text, w=normal(64, 64 << version)), f"{version}.onnx")
        Path(f"{version}.txt").write_text(f"f{version}(Tensor x) -> Tensor")
    os.mkdir("out")
    assert not save(request.param, 0)
    if request.param == "shards":  # A set never replaces another.
        os.rename("out/shards", "out/earlier")
    return request.param


def save_in_child(kind, prepare):
    """Saves the second model, and gives the exit status."""
    if (child := os.fork()) == 0:
        try:
            with open(os.devnull, "w") as sys.stdout, open(os.devnull, "w") as sys.stderr:
                prepare()
                os._exit(save(kind, 1) or 0)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def limit_files(size, kill):
    """A write past `size` fails as on a full disk, or ends the process on the spot."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kill else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("kind", [*COMMANDS, "tuning", "header"], indirect=True)
def test_a_save_that_is_cut_short_changes_nothing(kind):
    earlier, names = contents(), os.listdir("out")
    sizes = (0, max(map(len, earlier.values())) // 2)
    for size in sizes:
        # Tuning goes on without its cache.
        assert save_in_child(kind, lambda s=size: limit_files(s, False)) == (kind != "tuning")
        assert (contents(), os.listdir("out")) == (earlier, names)
    for size in sizes:
        assert save_in_child(kind, lambda s=size: limit_files(s, True)) == -signal.SIGXFSZ
        assert contents() == earlier
    assert not save(kind, 1)
    assert contents() != earlier


def stop_at(count, kill):
    """Stops the save at one of its changes to the folder."""
    changes = itertools.count()

    def hook(event, _):
        if event in ("os.rename", "os.link", "os.remove") and next(changes) == count:
            if kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, "No space left on device")

    sys.addaudithook(hook)


@pytest.mark.parametrize("kill", [False, True])
@pytest.mark.parametrize("kind", ["onnx and data"], indirect=True)
def test_a_model_and_its_data_belong_together_at_every_moment(kind, kill):
    def result(path):
        return graphkiln.load(path).run({"x": normal(4, 64)})["y"]

    expected, versions = [result("0.onnx"), result("1.onnx")], []
    for count in range(9):
        save_in_child(kind, lambda count=count: stop_at(count, kill))
        actual = result("out/m.onnx")
        versions.append(int(actual.shape == expected[1].shape))
        np.testing.assert_array_equal(actual, expected[versions[-1]])
        names = sorted(os.listdir("out"))
        shutil.rmtree("out")
        os.mkdir("out")
        save(kind, 0)
    assert set(versions) == {0, 1}
    assert names == ["m.onnx", "m.onnx.data"]


@pytest.mark.parametrize("kind", ["kiln"], indirect=True)
def test_a_private_file_stays_private(kind):
    os.chmod("out/m.kiln", 0o600)
    graphkiln.load("out/m.kiln").save("out/m.kiln")
    assert os.stat("out/m.kiln").st_mode & 0o777 == 0o600
