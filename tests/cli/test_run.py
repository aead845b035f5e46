import contextlib
import json
import os
import pty
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import normal, parse

import graphkiln
from graphkiln.cli import COMMANDS, arrays

X, Y = normal(2, 3), normal(2, 3, seed=1)


def save(text, path="model.onnx"):
    onnx.save(parse(text), path)
    return path


@pytest.fixture
def model(command):
    np.save("x.npy", X)
    np.save("y.npy", Y)
    np.savez("both.npz", y=Y, x=X)
    onnx.save_tensor(onnx.numpy_helper.from_array(Y, "y"), "y.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(X), "unnamed.pb")
    return save("g (float[n, 3] x, float[n, 3] y) => (d, file) { d = Sub(x, y) file = Neg(y) }")


@pytest.mark.parametrize(
    "inputs",
    [
        ["both.npz"],
        ["x.npy", "y.npy"],
        ["y=y.npy", "x=x.npy"],
        ["y.pb", "unnamed.pb"],
        ["x.npy", "y=both.npz"],
    ],
)
def test_inputs_come_from_files(command, model, inputs):
    status, _, err = command("run", model, *(f"--input={word}" for word in inputs), "-o", "o.npz")
    assert status == 0 and "Generated" not in err
    saved = np.load("o.npz")
    np.testing.assert_array_equal(saved["d"], X - Y)
    np.testing.assert_array_equal(saved["file"], -Y)


def test_summary_describes_each_output(command, model):
    d, _ = json.loads(command("run", model, "-i", "both.npz", "--json").out)["outputs"]
    assert (d["name"], d["dtype"], d["shape"]) == ("d", "float32", [2, 3])
    assert (d["min"], d["max"]) == ((X - Y).min(), (X - Y).max())
    assert d["mean"] == pytest.approx((X - Y).mean(), abs=1e-6)
    row = command("run", model, "-i", "both.npz").out.splitlines()[1]
    assert row.split()[:5] == ["d", "float32", "(2,", "3)", f"{d['min']:.5g}"]


def test_missing_inputs_are_generated_from_the_seed(command, model):
    first = command("run", model, "--dim", "n=5")
    assert 'Generated input "x": float32 (5, 3), seed 0' in first.err
    assert command("run", model, "--dim", "n=5").out == first.out
    assert command("run", model, "--dim", "n=5", "--seed", 1).out != first.out


@pytest.mark.parametrize(
    ("words", "shape"),
    [([], (1, 3)), (["-i", "x.npy"], (2, 3)), (["--shape=x=4x3"], (4, 3)), (["--dim=n=0"], (0, 3))],
)
def test_generated_inputs_fit_the_others(command, model, words, shape):
    status, _, err = command("run", model, *words)
    assert status == 0 and f'"y": float32 {shape}' in err


@pytest.mark.parametrize("kind", ["bool", "int64", "uint8", "float16", "bfloat16", "string"])
@pytest.mark.parametrize("shape", ["", "[2, 3]"])
def test_every_type_is_generated_saved_and_read_back(command, kind, shape):
    model = save(f"g ({kind}{shape} x) => (y) {{ y = Identity(x) }}")
    first = command("run", model, "-o", "y.npy", "--json")
    assert first.status == 0, first.err
    assert command("run", model, "-i", "y.npy", "--json").out == first.out


def test_raw_bytes_regain_the_input_type(command):
    np.save("x.npy", np.array([1.5, -2], ml_dtypes.bfloat16))
    model = save("g (bfloat16[2] x) => (y) { y = Cast<to = 1>(x) }")
    (y,) = json.loads(command("run", model, "-i", "x.npy", "--json").out)["outputs"]
    assert y["first"] == [1.5, -2]


def test_json_stays_strict_with_non_finite_outputs(command):
    model = save("g (float[2] x) => (y) { z = Sub(x, x) y = Div(z, z) }")
    report = json.loads(command("run", model, "--json").out, parse_constant=pytest.fail)
    assert report["outputs"][0]["first"] == [None, None]


def test_sequences_and_maps_are_saved_as_tensors(tmp_path):
    arrays.write(tmp_path / "o.npz", {"s": [X, Y], "m": {"a": 0.5}, "absent": None})
    saved = np.load(tmp_path / "o.npz")
    assert list(saved) == ["s.0", "s.1", "m.keys", "m.values"]
    np.testing.assert_array_equal(saved["s.1"], Y)


@pytest.mark.parametrize("name", ["s.0", "a\0b", "caf\udce9"])
def test_a_name_that_the_file_would_lose_is_refused(tmp_path, name):
    with pytest.raises(graphkiln.Error, match="under the name"):
        arrays.write(tmp_path / "o.npz", {"s": [X], name: Y})
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-i", "z=x.npy"], 'no input "z"'),
        (["-i", "x=x.npy", "-i", "both.npz"], '"x" is given twice'),
        (["-i", "x.npy"] * 3, "3 inputs given, but the model has 2"),
        (["-i", "absent.npy"], "No such file"),
        (["-i", "model.onnx"], "not an .npy, .npz or .pb file"),
        (["-i", "cut.npy"], "not a valid .npy file"),
        (["-i", "cut.npz"], "not a valid .npz file"),
        (["-i", "cut.pb"], "not a valid .pb file"),
        (["-i", "notes.npz"], '"x" is not an array'),
        (["-i", "pickled.npy"], "not a valid .npy file"),
        (["-i", "wide.npy"], '"x" has shape (2, 4)'),
        (["-i", "text.npy"], '"x"'),
        (["--dim", "m=2"], 'no symbolic dimension "m"'),
        (["--dim", f"n={2**62}"], "too large"),
        (["--select", "e"], 'no output "e"'),
        (["--device", "the abacus"], "the abacus"),
        (["-o", "two.npy"], "one tensor, not 2"),
        (["-o", "no/folder.npz"], 'cannot write "no/folder.npz"'),
    ],
)
def test_bad_arguments_are_explained(command, model, words, message):
    for name in ("x.npy", "both.npz", "y.pb"):
        Path("cut").with_suffix(Path(name).suffix).write_bytes(Path(name).read_bytes()[:-9])
    np.save("pickled.npy", np.array([{}]))
    with zipfile.ZipFile("notes.npz", "w") as archive:
        archive.writestr("x", "1, 2, 3")
    np.save("wide.npy", normal(2, 4))
    np.save("text.npy", np.full((2, 3), "a"))
    before = set(os.listdir())
    status, out, err = command("run", model, *words)
    assert (status, out) == (1, "") and message in err
    assert set(os.listdir()) == before


@pytest.mark.parametrize("word", ["--dim=n", "--dim=n=-1", "--threads=0", "--output=a.txt"])
def test_wrong_usage_exits_with_2(command, model, word):
    assert command("run", model, word).status == 2


@pytest.mark.parametrize("name", ["absent.onnx", "cut.onnx", "page.onnx", "cycle.onnx", "."])
def test_bad_models_give_one_line_and_no_traceback(model, name):
    Path("cut.onnx").write_bytes(Path(model).read_bytes()[:40])
    Path("page.onnx").write_text("<!doctype html><p>Not found")
    save("g (float[1] x) => (a) { a = Add(x, b) b = Neg(a) }", "cycle.onnx")
    run = subprocess.run([sys.executable, "-m", "graphkiln", "run", name], capture_output=True)
    (line,) = run.stderr.decode().splitlines()
    assert run.returncode == 1 and line.startswith("ModelError: ") and name in line


def test_names_cannot_drive_the_terminal(command):
    model = parse("g (float[1] x) => (y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "x\x1b[2J"
    model.graph.output[0].name = model.graph.node[0].output[0] = "[red]y\x07"
    onnx.save(model, "model.onnx")
    _, out, err = command("run", "model.onnx")
    assert r"[red]y\x07" in out and r"x\x1b[2J" in err
    assert "\x1b" not in command("run", "model.onnx", "--shape", "z=1").err


def test_a_name_that_the_terminal_cannot_show_is_spelt_out(command):
    Path("model.onnx").write_bytes(
        parse("g (float x) => (yyy) { yyy = Neg(x) }")
        .SerializeToString()
        .replace(b"yyy", "窯".encode())
    )
    words = [sys.executable, "-m", "graphkiln", "run", "model.onnx"]
    shown = subprocess.check_output(words, env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert rb"\u7aaf" in shown


def test_a_search_does_not_start_without_a_place_for_its_result(command, model):
    status, out, err = command("compile", model, "--search", "-o", "no/m.kiln")
    assert (status, out) == (1, "") and 'there is no folder "no"' in err


def test_progress_shows_on_a_terminal_only(command, model):
    assert "Loading" not in command("run", model).err
    screen, terminal = pty.openpty()
    words = [sys.executable, "-m", "graphkiln", "run", model]
    shown = b""
    with subprocess.Popen(words, stderr=terminal, env=os.environ | {"TERM": "xterm"}):
        os.close(terminal)
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO.
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert b"Loading model.onnx" in shown


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(command, name):
    assert name in command("--help").out
    status, out, _ = command(name, "--help")
    assert status == 0 and f"usage: graphkiln {name}" in out
