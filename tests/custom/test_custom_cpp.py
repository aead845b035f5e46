"""The C++ example, built out of tree with the installed header and CMake package."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import assert_close, normal, parse

import graphkiln
from graphkiln import custom
from graphkiln.custom import glue

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "cpp_operator"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    build = tmp_path_factory.mktemp("operators")
    package = subprocess.check_output([sys.executable, "-m", "graphkiln.custom", "--cmake-dir"])
    settings = [
        f"-Dgraphkiln_DIR={package.decode().strip()}",
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Wno-missing-field-initializers -Werror",
    ]
    subprocess.run(["cmake", "-S", EXAMPLE, "-B", build, "-G", "Ninja", *settings], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "libdemo.so"


@pytest.fixture
def operators(library):
    loaded = custom.load_library(library)
    yield loaded
    for op in loaded.values():
        op.remove()


def medians(x, window):
    return np.median(np.lib.stride_tricks.sliding_window_view(x, window, 1), 2)


def test_the_example(library):
    assert subprocess.check_output([sys.executable, EXAMPLE / "run.py", library], text=True) == (
        "direct: [[2.0, 8.0, 3.0]]\nin a model: [[3.0, 12.0, 4.5]]\n"
    )


def test_direct_calls(operators):
    x, total = normal(3, 20), np.ones((20, 3), np.float32).T
    assert_close(operators["sliding_median"](x, np.float32(2), window=5), medians(x, 5) + 2)
    assert operators["accumulate_"](total, x, 2) is total
    assert_close(total, 1 + 2 * x)


def test_free_sizes_and_padding_in_a_model(operators):
    text = "g (float[N, T] x) => (y) { m = demo.sliding_median <window = 5> (x) y = Add(m, m) }"
    model = graphkiln.load(parse(text))
    first = model._compiler.simplified().nodes[0]
    assert first.outputs[0].shape[0] == first.inputs[0].shape[0]
    for x in (normal(3, 9), normal(2, 40)):
        assert_close(model.run({"x": x})["y"], 2 * medians(x, 5))
    sizes = {b.value: b.bytes for b in model.memory_plan({"x": (3, 9)}).buffers}
    assert (sizes["m"], sizes[""]) == (3 * 16 * 4, 5 * 4)


def test_exceptions_become_errors(operators):
    with pytest.raises(graphkiln.ModelError, match=r'sliding_median "y": .*x must be a matrix'):
        graphkiln.load(parse("g (float[4] x) => (y) { y = demo.sliding_median(x) }"))
    with pytest.raises(graphkiln.UnsupportedError, match=r"no kernel .* applies to float64"):
        operators["sliding_median"](np.zeros((2, 5)))
    model = graphkiln.load(parse("g (double[N] x) => (y) { y = demo.accumulate_(x, x) }"))
    with pytest.raises(graphkiln.Error, match="kernel custom: a tensor is read as the wrong type"):
        model.run({"x": np.zeros(3)})


def test_what_is_no_such_library(tmp_path):
    with pytest.raises(graphkiln.InputError, match="cannot load the library"):
        custom.load_library(tmp_path / "missing.so")
    with pytest.raises(graphkiln.InputError, match="defines no operator"):
        custom.load_library(graphkiln._core.__file__)


def test_the_glue_names_the_line_of_a_bad_schema():
    with pytest.raises(custom.SchemaError, match=r"ops\.txt:3: the type Tensr"):
        glue.generate("# note\nf(Tensor x) -> Tensor\ng(Tensr x) -> Tensor", "ops.txt")


def test_the_glue_compiles_for_every_type(tmp_path):
    schema = (
        'a.b::new(Tensor(a!) this, Tensor? y, int[] i, float[2]? f, bool b, str s="é", *,'
        " float? default=None) -> (Tensor, Tensor(a!), Tensor)"
    )
    source = glue.generate(schema, "").replace("#pragma once", "")
    source += "const graphkiln::Definition<a::b::new_> definition{nullptr, {}};"
    (tmp_path / "all.cpp").write_text(source, "utf-8")
    include = custom.cmake_dir().with_name("include")
    subprocess.run(
        ["c++", "-std=c++20", "-fsyntax-only", "-I", include, tmp_path / "all.cpp"], check=True
    )
