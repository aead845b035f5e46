"""Runs the search's programs on the engine, and checks them against ONNX Runtime."""

import numpy as np
from harness import assert_close, normal, reference, single

from graphkiln._core import Graph
from graphkiln.loading import from_graph
from graphkiln.search.emission import Emitter, Weights
from graphkiln.search.expressions import Input, convolution, product


def stage(operator, x, w, **attributes):
    if operator == "MatMul":
        return product(Input("x", x), Input("w", w))
    return convolution(operator, Input("x", x, True), Input("w", w), **attributes)


def check_on_the_engine(original, program):
    """Tuned, portable and exported, it gives what the original's operator does."""
    x, w = (normal(*operand.shape, seed=i) for i, operand in enumerate(original.operands))
    bias = [] if original.operator == "MatMul" else [normal(original.shape[1])]
    model, feeds = single(original.operator, x, w, *bias, **dict(original.attributes))
    (expected,) = reference(model, feeds)
    graph = Graph()
    given = graph.add_input("x", np.dtype("float32"), x.shape)
    weights, shift = Weights(graph.constant(w)), graph.constant(*bias) if bias else None
    graph.set_outputs({"y": Emitter(graph).add_instead(original, program, given, weights, shift)})
    for optimize in (True, False):
        built = from_graph(graph, optimize=optimize)
        assert_close(built.run({"x": x})["y"], expected, 1e-4)
    assert_close(reference(built.to_onnx(), {"x": x})[0], expected, 1e-4)

    # A NaN reaches only the outputs whose windows hold it.
    marked = np.zeros_like(x)
    marked.flat[x.size // 2] = 1
    model, feeds = single(original.operator, marked, np.ones_like(w), **dict(original.attributes))
    expected[reference(model, feeds)[0] > 0] = x[marked > 0] = np.nan
    assert_close(from_graph(graph).run({"x": x})["y"], expected, 1e-4)
    assert_close(reference(built.to_onnx(), {"x": x})[0], expected, 1e-4)
