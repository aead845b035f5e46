"""The examples and the README's commands, as a reader would run them."""

import re
import runpy
import shlex
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from harness import parse

import graphkiln

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def example(name):
    script = ROOT / "docs" / "examples" / name
    return subprocess.check_output([sys.executable, script], text=True).splitlines()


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


def test_text_generation_keeps_its_cache():
    """The stand-in for SmolLM2 predicts the sum of all the tokens so far."""
    proto = parse(
        """g (int64[1, n] input_ids, int64[1, m] attention_mask, int64[1, n] position_ids,
              int64[1, p] past) => (logits, present) {
            present = Concat<axis = 1>(past, input_ids)  seen = Mul(present, attention_mask)
            sum = ReduceSum(seen)  logits = OneHot(sum, depth, values) }""",
        depth=np.int64(32),
        values=np.float32([0, 1]),
    )
    proto.graph.input[3].name = proto.graph.node[0].input[0] = "past.0"
    proto.graph.output[1].name = proto.graph.node[0].output[0] = "present.0"
    proto.graph.node[1].input[0] = "present.0"
    generate = runpy.run_path(ROOT / "docs" / "examples" / "generate_text.py")["generate"]
    assert [*islice(generate(graphkiln.load(proto), [1, 2]), 4)] == [3, 6, 12, 24]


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
