"""Optimized and unoptimized runs agree with ONNX Runtime on seeded random graphs.

Set GRAPHKILN_RANDOM_GRAPHS to try more graphs of each kind.
"""

import os

import numpy as np
import onnx
import pytest
import random_steps as steps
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


def both_ways(g):
    model = g.model()
    return [graphkiln.load(model, optimize=optimize) for optimize in (True, False)]


def test_special_values_in_any_operator(seed):
    """ONNX Runtime drops NaN in several of these, so the portable kernels decide."""
    g = Graph(seed)
    g.input(g.pick([1, 2]), g.pick([3, 16, 32]), *[g.pick([5, 19])] * g.pick([1, 2]))
    g.grow([*POINTWISE, *ROWS, *IMAGES, steps.bounded], 4)
    tuned, plain = both_ways(g)
    feeds = g.feeds(special=[g.pick([np.nan, np.inf, -np.inf])])
    assert_close(list(tuned.run(feeds).values()), list(plain.run(feeds).values()), 2e-4)


def test_outliers_in_images(seed):
    """What an outlier leaves alone on the portable kernels, it leaves alone on the tuned ones."""
    g = Graph(seed)
    g.input(1, g.pick([3, 16, 32]), 19, g.pick([19, 30]))
    g.grow([steps.conv, steps.residual_block, steps.upsample], 2)
    (tuned, plain), feeds = both_ways(g), g.feeds()
    clean = plain.run(feeds)
    pixel = feeds["x0"][0, :, g.random.randrange(19), g.random.randrange(19)]
    pixel[...] = np.nan
    reached = plain.run(feeds)
    pixel[...] = g.pick([-9999, 1e20, np.inf, np.nan])
    for name, actual in tuned.run(feeds).items():
        misses = ~np.isnan(reached[name])
        assert_close(actual[misses], clean[name][misses], 2e-4)


def test_float16_is_rounded_on_the_way_to_a_step(seed):
    """These operators round correctly, so a step must see the very same bits."""
    g = Graph(seed, dtype=np.float16)
    any_shape(g)
    g.grow([steps.binary, steps.with_number, steps.quotient, steps.scaled] * 2 + MOVES, 8)
    last = steps.stepped(g, g.tensors[-1]).name
    tuned, plain = both_ways(g)
    feeds = g.feeds(special=(300, 6e-8))
    np.testing.assert_array_equal(tuned.run(feeds)[last], plain.run(feeds)[last], strict=True)
