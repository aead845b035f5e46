"""What the general rules derive, with no template for any of it."""

import itertools
import random

import pytest
from programs import check_on_the_engine, stage

from graphkiln.search import rules
from graphkiln.search.derivation import derive
from graphkiln.search.equivalence import are_equal
from graphkiln.search.expressions import kernel_of


def derived(original, operator, weights, **attributes):
    """Finds a program whose kernel has these weights and attributes, and checks it."""
    for program, steps, _ in derive(original):
        kernel = kernel_of(program)
        found = kernel.operator == operator and kernel.operands[1].shape == weights
        if found and dict(kernel.attributes).items() >= attributes.items():
            assert are_equal(original, program)
            check_on_the_engine(original, program)
            return kernel, [step.split()[0] for step in steps]
    pytest.fail("it was not derived")


def test_convolution_as_a_product_and_a_shifted_sum():
    original = stage("Conv", (2, 5, 7, 8), (4, 5, 3, 3), pads=[1] * 4)
    kernel, steps = derived(original, "MatMul", (5, 9 * 4))
    assert kernel.operands[0].shape == (2 * 7 * 8, 5)
    assert steps == ["substitute"] * 2


def test_convolution_as_a_product_of_unfolded_patches():
    derived(stage("Conv", (2, 5, 7, 8), (4, 5, 3, 3), pads=[1] * 4), "MatMul", (9 * 5, 4))


def test_transposed_convolution_as_a_product_or_an_ordinary_convolution():
    original = stage("ConvTranspose", (2, 5, 6, 7), (5, 3, 4, 4), strides=[2, 2], pads=[1] * 4)
    derived(original, "MatMul", (5, 16 * 3))
    derived(original, "Conv", (4 * 3, 5, 2, 2), strides=(1, 1))


@pytest.mark.parametrize(("side", "dilation"), [(12, 2), (13, 2), (12, 3), (20, 4)])
def test_dilated_as_dense_convolution(side, dilation):
    original = stage(
        "Conv", (1, 5, side, side), (4, 5, 3, 3), dilations=[dilation] * 2, pads=[dilation] * 4
    )
    kernel, _ = derived(original, "Conv", (4, 5, 3, 3), dilations=(1, 1), strides=(1, 1))
    assert kernel.shape[0] == dilation**2


def test_five_by_five_as_three_by_three_pieces():
    original = stage("Conv", (1, 3, 14, 15), (2, 3, 5, 5), pads=[2] * 4)
    derived(original, "Conv", (2, 4 * 3, 3, 3), dilations=(1, 1))
    derived(original, "Conv", (4 * 2, 3, 3, 3), dilations=(1, 1))


def test_three_dimensions_as_two():
    derived(stage("Conv", (2, 3, 4, 6, 7), (2, 3, 3, 3, 3), pads=[1] * 6), "Conv", (2, 9, 3, 3))


@pytest.mark.parametrize(
    ("a", "b"), [((3, 4, 5), (5, 6)), ((2, 1, 4, 5), (3, 5, 6)), ((1, 5), (5, 1))]
)
def test_products(a, b):
    original = stage("MatMul", a, b)
    program = next(derive(original)).program
    assert are_equal(original, program)
    check_on_the_engine(original, program)


def test_a_bound_is_relaxed_only_where_padding_hides_it():
    original = stage("Conv", (1, 1, 9), (1, 1, 5))
    output, taps = original.iterators
    assert rules.split(original, taps, 2) is not None
    shortened = original._replace(iterators=(output, taps := type(taps)(taps.steps, 3)))
    assert rules.split(shortened, taps, 2) is None
    assert rules.substitute(shortened, taps, output, 1) is None


@pytest.mark.parametrize("seed", range(40))
def test_whatever_is_derived_is_equal(seed):
    draw = random.Random(seed)
    spatial, groups = draw.choice([1, 2, 2]), draw.choice([1, 1, 2])

    def some(low, high, count=spatial):
        return [draw.randint(low, high) for _ in range(count)]

    operator = draw.choice(["Conv", "ConvTranspose"])
    outer, inner, batch = some(1, 3, 3)
    original = stage(
        operator,
        (batch, groups * (inner if operator == "Conv" else outer), *some(9, 12)),
        (groups * outer, inner, *some(1, 5)),
        group=groups,
        strides=some(1, 3),
        dilations=some(1, 2),
        pads=some(0, 3, 2 * spatial),
    )
    found = list(itertools.islice(derive(original), 60))
    for program, *_ in [found[0], *draw.choices(found, k=2)]:
        assert are_equal(original, program)
        check_on_the_engine(original, program)
