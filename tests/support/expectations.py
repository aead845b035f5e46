"""Short ways to state what one node gives, or that it is refused."""

import pytest
from harness import check, single

import graphkiln


def gives(expected, op_type, *inputs, tolerance=1e-5, **options):
    """`expected` is an array, or a list with one for each output."""
    expected = expected if isinstance(expected, list) else [expected]
    check(*single(op_type, *inputs, outputs=len(expected), **options), expected, tolerance)


def result(op_type, *inputs, **options):
    model, feeds = single(op_type, *inputs, **options)
    return graphkiln.load(model).run(feeds)["y0"]


def refuses(message, op_type, *inputs, **options):
    """At load or in the run, with an error that names the node."""
    model, feeds = single(op_type, *inputs, **options)
    for optimize in (False, True):
        with pytest.raises(graphkiln.Error, match=f'"node".*({message})'):
            graphkiln.load(model, optimize=optimize).run(feeds)
