"""Optimized and unoptimized runs agree with ONNX Runtime on seeded random graphs.

Set GRAPHKILN_RANDOM_GRAPHS to try more graphs of each kind.
"""

import os

import numpy as np
import onnx
import pytest
from harness import assert_close, reference
from random_graphs import SIZES, Graph
from random_steps import IMAGES, MOVES, POINTWISE, ROWS, linear, total

import graphkiln

pytestmark = pytest.mark.parametrize("seed", range(int(os.getenv("GRAPHKILN_RANDOM_GRAPHS", "60"))))


def agree(g, **feeding):
    """Runs each loaded model on several shapes, so that a plan left from the last one shows."""
    model = g.model()
    loaded = {optimize: graphkiln.load(model, optimize=optimize) for optimize in (False, True)}
    for _ in range(2):
        feeds = g.feeds(**feeding)
        expected = reference(model, feeds)
        for optimize, engine in loaded.items():
            for (name, actual), wanted in zip(engine.run(feeds).items(), expected, strict=True):
                try:
                    assert_close(actual, wanted, 2e-4)
                except AssertionError as error:
                    text = onnx.printer.to_text(model.graph).partition("{\n")[2]
                    raise AssertionError(f"{name} with {optimize=}, in\n{text}") from error


def any_shape(g):
    g.input(*(g.size(free) for free in "abcd"[: g.random.randint(0, 4)]))


def test_mixed(seed):
    g = Graph(seed)
    any_shape(g)
    g.grow(POINTWISE + MOVES + ROWS + IMAGES, 10)
    agree(g)


def test_sequences(seed):
    g = Graph(seed)
    g.input(g.pick(["batch", 1, 2]), g.pick(["length", 1, 7, 37]), g.pick([5, 16, 48, 67]))
    g.grow(POINTWISE + ROWS * 2 + MOVES[:2], 8)
    agree(g)


def test_images(seed):
    g = Graph(seed)
    spatial = (g.pick([free, 5, 12, 19]) for free in ("height", "width"))
    g.input(g.pick(["batch", 1, 1]), g.pick([3, 8, 16, 19, 32]), *spatial)
    g.grow(POINTWISE + IMAGES * 3 + MOVES[-3:], 8)
    agree(g)


def test_empty_tensors(seed):
    g = Graph(seed, [0, 0, *SIZES[:4]])
    any_shape(g)
    g.grow([*POINTWISE, *MOVES, linear, total], 8)
    agree(g, least=0)


def test_nan_and_infinity(seed):
    g = Graph(seed)
    any_shape(g)
    g.grow([*POINTWISE, *POINTWISE, *MOVES, linear, total], 6)
    agree(g, special=(np.nan, np.inf, -np.inf, 0))
