"""A pointwise convolution reads the parts of a Concat in place."""

import harness
import pytest
from harness import normal, parse
from steps import check, steps_of


def network(widths, filters, attributes="", also="", bias=", bias"):
    a, b, c = widths
    return parse(
        f"""g (float[n, 8, h, w] x, float[n, {c}, h, w] z) => (y{", j" * bool(also)}) {{
            t = Conv(x, first)
            p, q = Split<axis = 1>(t, sizes)
            j = Concat<axis = 1>(q, z, p)
            s = Conv{attributes}(j, second{bias})
            y = Relu(s)
        }}""",
        first=normal(a + b, 8, 1, 1),
        sizes=[a, b],
        second=normal(filters, a + b + c, 1, 1),
        bias=normal(filters),
    )


def feeds_for(widths, batch=2):
    return {"x": normal(batch, 8, 9, 7), "z": normal(batch, widths[2], 9, 7)}


@pytest.mark.parametrize("widths", [(16, 16, 16), (34, 17, 51), (256, 128, 256), (600, 600, 600)])
@pytest.mark.parametrize(("filters", "bias"), [(5, ", bias"), (130, ", bias"), (20, "")])
def test_parts_are_not_joined(widths, filters, bias):
    model, feeds = network(widths, filters, bias=bias), feeds_for(widths)
    assert "Concat" not in check(model, feeds, runs="conv:f32 conv:f32")
    assert not any(step.startswith("concat") for step in steps_of(model, feeds))


@pytest.mark.parametrize(
    ("widths", "attributes", "also"),
    [
        ((16, 16, 3), "", ""),
        ((16, 16, 16), "<strides = [2, 1]>", ""),
        ((16, 16, 16), "<pads = [0, 1, 0, 0]>", ""),
        ((16, 16, 16), "", "joined"),
    ],
)
def test_other_cases_keep_the_concat(widths, attributes, also):
    assert "Concat" in harness.check(network(widths, 20, attributes, also), feeds_for(widths))


def test_an_empty_batch():
    harness.check(network((16, 16, 16), 20), feeds_for((16, 16, 16), 0), [normal(0, 20, 9, 7)])
