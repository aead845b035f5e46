import math

import numpy as np
import pytest
from expectations import gives, refuses, result
from harness import check, normal, parse, single

import graphkiln

COUNT = 20_000


def assert_follows(draws, cumulative):
    """Kolmogorov's test, at a level of one in a thousand."""
    expected = np.vectorize(cumulative)(np.sort(draws.astype(np.float64)))
    assert np.abs(expected - np.arange(COUNT) / COUNT).max() < 1.95 / math.sqrt(COUNT)


def assert_frequency(hits, chance):
    assert abs(hits.mean() - chance) <= 4 * math.sqrt(chance * (1 - chance) / hits.size)


def test_uniform():
    draws = result("RandomUniform", shape=[COUNT], low=-1.0, high=3.0, seed=1.0)
    assert draws.dtype == np.float32
    assert_follows(draws, lambda x: (x + 1) / 4)


def test_normal():
    like = np.zeros(COUNT, np.int8)
    draws = result("RandomNormalLike", like, dtype=11, mean=5.0, scale=2.0, seed=1.0)
    assert draws.dtype == np.float64
    assert_follows(draws, lambda x: (1 + math.erf((x - 5) / 2 / math.sqrt(2))) / 2)


def test_bernoulli():
    chances = np.float32([0, 0.2, 0.9, 1])
    draws = result("Bernoulli", np.tile(chances, (COUNT, 1)), dtype=9, seed=1.0)
    assert draws.dtype == np.bool_
    for hits, chance in zip(draws.T, chances, strict=True):
        assert_frequency(hits, chance)


def test_multinomial():
    logits = np.float32([[-np.inf, 1000, 1001, -np.inf], [0, 0, 0, 0]])
    draws = result("Multinomial", logits, sample_size=COUNT, seed=1.0)
    assert draws.dtype == np.int32
    chances = [[0, 1 / (1 + math.e), 1 / (1 + 1 / math.e), 0], [0.25] * 4]
    for (row, label), chance in np.ndenumerate(chances):
        assert_frequency(draws[row] == label, chance)


def test_a_whole_seed_draws_as_numpy_does():
    uniform, gaussian = (
        result(name, shape=[1501], dtype=11, seed=7.0) for name in ("RandomUniform", "RandomNormal")
    )
    np.testing.assert_array_equal(uniform, np.random.RandomState(7).rand(1501))
    np.testing.assert_allclose(gaussian, np.random.RandomState(7).randn(1501), 1e-12)


def test_a_seed_fixes_the_draws():
    first, again, other = (result("RandomNormal", shape=[9], seed=s) for s in (0.25, 0.25, 0.5))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    "outer",
    [
        "Loop<body = b (int64 j, bool c) => (c, inner) {{ {} }}>(three, yes)",
        "Scan<num_scan_inputs = 1, body = b (float[] row) => (inner) {{ {} }}>(rows)",
    ],
)
def test_each_iteration_draws_anew_from_a_seed(outer):
    inner = """inner = Loop<body = a (int64 i, bool go) => (go, draw) {
        draw = RandomUniform<shape = [2], seed = 1.0>() }>(three, yes)"""
    text = f"g () => (y) {{ y = {outer.format(inner)} }}"
    model = graphkiln.load(parse(text, three=np.int64(3), yes=np.True_, rows=normal(3, 1)))
    draws = model.run({})["y"]
    assert len(np.unique(draws)) == 18
    np.testing.assert_array_equal(model.run({})["y"], draws)


def test_draws_without_a_seed_are_neither_folded_nor_merged():
    text = "g () => (a, b) { a = RandomUniformLike(w)\n b = RandomUniformLike(w) }"
    model = graphkiln.load(parse(text, w=normal(9)))
    draws = [*model.run({}).values(), *model.run({}).values()]
    assert len({x.tobytes() for x in draws}) == 4


def test_dropout_in_training():
    x = normal(COUNT)
    model, feeds = single("Dropout", x, np.float32(0.75), np.True_, outputs=2, seed=1)
    y, mask = graphkiln.load(model).run(feeds).values()
    assert_frequency(mask, 0.25)
    np.testing.assert_array_equal(y, 4 * x * mask)


def test_dropout_keeps_every_nan():
    x = np.full(100, np.nan, np.float32)
    gives(x, "Dropout", x, np.float32(0.5), np.True_, seed=1)


@pytest.mark.parametrize("constant", [(), (2,)])
def test_dropout_outside_training(constant):
    x = normal(2, 3)
    model, feeds = single("Dropout", x, np.float32(0.5), np.False_, outputs=2, constant=constant)
    assert ("Dropout" in check(model, feeds)) == (not constant)


def test_the_mask_had_the_type_of_the_input_before_opset_10():
    x = normal(2, 3)
    gives([x, np.ones_like(x)], "Dropout", x, ratio=0.5, opset=7)


def test_bad_operands_are_refused():
    refuses("ratio", "Dropout", normal(2), np.float32(1), np.True_)
    refuses("shape", "RandomNormal", shape=[-1])
    refuses("cannot draw int32", "RandomUniformLike", np.int32([1]))
    refuses("no classes", "Multinomial", normal(2, 0))
    refuses("log-probability", "Multinomial", np.float32([[np.nan, 0]]))
