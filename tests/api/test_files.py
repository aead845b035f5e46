"""Nothing that is done to a model's files after the load changes a result or ends the process."""

import os
import pickle
import resource
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import normal, parse

import graphkiln
from graphkiln import _core

FEEDS = {"i": np.arange(300)}
FORMS = ["onnx", "constants", "external", "kiln"]


def network(seed=0, shift=0):
    """Weights that are packed, used as they are, and given back. `shift` moves them in the file."""
    model = parse(
        """g (int64[N] i) => (y, given) {
            e = Gather(table, i)  p = MatMul(e, w)  y = Add(p, bias)
        }""",
        table=normal(300, 128, seed=seed),
        w=normal(128, 40, seed=seed),
        bias=normal(40, seed=seed),
        given=normal(5000, seed=seed),
    )
    model.producer_name = "p" * (1 + shift)
    return model


def write(folder, form, seed=0, shift=0):
    """Returns the model's path, and that of the file with its weights."""
    folder.mkdir(exist_ok=True)
    model, path = network(seed, shift), folder / "model"
    if form == "constants":
        while model.graph.initializer:
            tensor = model.graph.initializer.pop()
            node = onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
            model.graph.node.insert(0, node)
    if form == "kiln":
        graphkiln.load(model).save(path)
    else:
        onnx.save(model, path, "protobuf", save_as_external_data=form == "external", location="w")
    return path, folder / "w" if form == "external" else path


def assert_first_results(model, optimize=True):
    expected = graphkiln.load(network(), optimize=optimize).run(FEEDS)
    np.testing.assert_equal(model.run(FEEDS), expected)


def overwrite(target, source):
    """In place, as `cp -p` would if the two had the same times."""
    before = target.stat()
    target.write_bytes(source.read_bytes())
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def copies(model, folder):
    yield lambda: graphkiln.load(model.to_onnx())
    yield lambda: pickle.loads(pickle.dumps(model))
    yield lambda: model.save(folder / "copy") or graphkiln.load(folder / "copy")


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("form", FORMS)
def test_other_weights_over_the_file_change_no_result(tmp_path, form, shift, optimize):
    path, weights = write(tmp_path, form, 0, shift)
    model = graphkiln.load(path, optimize=optimize)
    overwrite(weights, write(tmp_path / "other", form, 1, shift)[1])
    assert_first_results(model, optimize)


@pytest.mark.parametrize("form", FORMS)
def test_truncation_does_not_end_the_process(tmp_path, form):
    script = """if True:
        import os, sys, graphkiln, numpy
        models = [graphkiln.load(sys.argv[1], optimize=optimize) for optimize in (False, True)]
        run = lambda: [model.run({"i": numpy.arange(300)}) for model in models]
        first = run()
        os.truncate(sys.argv[2], 0)
        numpy.testing.assert_equal(run(), first)
    """
    subprocess.run([sys.executable, "-c", script, *write(tmp_path, form)], check=True)


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("change", ["overwrite", "truncate"])
@pytest.mark.parametrize("form", FORMS)
def test_a_copy_is_never_of_other_weights(tmp_path, form, change, is_deleted):
    path, weights = write(tmp_path, form)
    model = graphkiln.load(path)
    if change == "overwrite":
        overwrite(weights, write(tmp_path / "other", form, 1)[1])
    else:
        os.truncate(weights, 0)
    if is_deleted:
        weights.unlink()
    for copy in copies(model, tmp_path):
        with pytest.raises(graphkiln.ModelError, match=r"has been changed|does not match"):
            copy()
    assert not list(tmp_path.glob("copy")) + list(tmp_path.glob(".graphkiln*"))


@pytest.mark.parametrize("change", ["delete", "replace", "touch", "leave"])
@pytest.mark.parametrize("form", FORMS)
def test_a_copy_needs_only_the_old_contents(tmp_path, monkeypatch, form, change):
    monkeypatch.chdir(tmp_path)
    path, weights = write(Path("here"), form)
    model = graphkiln.load(path)
    {
        "delete": weights.unlink,
        "replace": lambda: write(tmp_path / "other", form, 1)[1].replace(weights),
        "touch": lambda: os.utime(weights, (1, 1)),
        "leave": lambda: monkeypatch.chdir(tmp_path.parent),
    }[change]()
    for copy in copies(model, tmp_path):
        assert_first_results(copy())


@pytest.mark.parametrize("form", FORMS)
def test_a_load_beside_a_writer_gives_the_model_or_an_error(tmp_path, form):
    path, weights = write(tmp_path, form)
    contents, done = weights.read_bytes(), threading.Event()

    def keep_writing():
        while not done.wait(0.0005):
            weights.write_bytes(contents)

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        for _ in range(100):
            try:
                model = graphkiln.load(path)
            except graphkiln.ModelError:
                continue
            assert_first_results(model)
    finally:
        done.set()
        writer.join()
    assert_first_results(graphkiln.load(path))


def lies_in(path, array):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if line.endswith(str(path)))
    return any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in spans)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("form", ["external", "kiln"])
def test_weights_stay_in_the_file_only_on_request(tmp_path, form, mmap):
    path, weights = write(tmp_path, form)
    model = graphkiln.load(path, mmap=mmap)
    assert lies_in(weights, model._core.graph().nodes[0].inputs[0].constant) == mmap
    graphkiln.load(network(1)).save(weights)  # by a rename
    assert_first_results(model)


def test_more_data_files_than_descriptors(tmp_path):
    weights = {f"w{i}": np.full(3, i, np.float32) for i in range(200)}
    model = parse(f"g (float x) => (y) {{ y = Sum(x, {', '.join(weights)}) }}", **weights)
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **options)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 50, limits[1]))
    try:
        loaded = graphkiln.load(tmp_path / "m.onnx")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert loaded.run({"x": np.float32(0)})["y"].tolist() == [19900] * 3


@pytest.mark.parametrize("size", [0, 1, 127, 128, 129, 1000, 2**18, 2**20 + 77])
def test_checksums_are_those_of_zlib(tmp_path, size):
    data = np.random.default_rng(size).bytes(size)
    (tmp_path / "f").write_bytes(data)
    for source in (_core.Source.of(data), _core.Source.open(bytes(tmp_path / "f"), b"")):
        assert source.checksum() == zlib.crc32(data)
    assert _core.crc32(data) == _core.crc32(np.frombuffer(data, np.uint8)) == zlib.crc32(data)
