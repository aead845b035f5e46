"""The examples and the README's commands, as a reader would run them."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import language_models
import pytest
from harness import parse

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def example(name, *words):
    script = ROOT / "docs" / "examples" / name
    return subprocess.check_output([sys.executable, script, *words], text=True).splitlines()


def test_small_network():
    lines = example("small_network.py")
    assert lines[0] == "takes ('batch', 4) gives ('batch', 3)"
    assert lines[2].startswith("batch of 5")


@pytest.mark.hub
def test_sentence_similarity():
    _, *ranking = example("sentence_similarity.py")
    assert [line.split()[1] for line in ranking] == ["Stoneware", "Bake", "The"]


@pytest.mark.hub
def test_the_readme_runs_a_pretrained_model(command):
    status, out, _ = command(*shlex.split(re.search(r"bin/graphkiln (run .*)", README)[1]))
    assert status == 0 and re.search(r"last_hidden_state +float32 +\(1, 16, 384\)", out)


def test_generate_text(tmp_path):
    folder = language_models.publish(tmp_path)
    first, rate, second, cached = example("generate_text.py", folder)
    assert first == language_models.continuation(
        language_models.prompt_of("How is a teapot made?"), 64
    )
    assert rate.endswith("0 tokens of the prompt cached)") and len(second) == 64
    assert cached.endswith("90 tokens of the prompt cached)")


def test_ci_runs_the_readme_test_command():
    assert (ROOT / ".ci" / "run").read_text().splitlines()[-1] in README.splitlines()


def test_batch_norm_in_place():
    assert example("batch_norm_in_place.py") == [
        "same arrays: [True, True, True]",
        "direct: [[-1.0, -2.0], [1.0, 2.0]] [0.2 2. ]",
        "session: [[0.0, 0.0], [1.0, 2.0]] [ 2. 20.]",
        "session: [[0.0, 0.0], [1.0, 2.0]] [ 3. 30.]",
    ]


def test_padded_convolutions():
    assert example("padded_convolutions.py") == [
        f"tap_by_tap first {8 * 52 * 4}",
        f"by_patches second {4 * 64 * 4}",
        f"by_patches workspace {8 * 9 * 25 * 4}",
        "agrees with the built-in kernel: True",
    ]


def test_the_common_path_imports_only_numpy(tmp_path):
    """`import onnx` alone takes longer than a small model's first result."""
    model = tmp_path / "m.onnx"
    model.write_bytes(parse("g (float[1] x) => (y) { y = Relu(x) }").SerializeToString())
    script = """if True:
        import sys, numpy
        before = set(sys.modules)
        import graphkiln
        graphkiln.load(sys.argv[1]).run({"x": numpy.ones(1, "f")})
        added = {name.split(".")[0] for name in sys.modules.keys() - before}
        print(*added - sys.stdlib_module_names - {"numpy"})"""
    assert subprocess.check_output([sys.executable, "-c", script, model]) == b"graphkiln\n"
