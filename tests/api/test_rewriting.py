"""Rules and passes from Python, and the graph that they see."""

import gc

import numpy as np
import pytest
from harness import assert_close, normal, parse

import graphkiln
from graphkiln.loading import from_graph
from graphkiln.rewriting import Graph, builtin_names, rule

X = normal(2, 3)
GELU = """g (float[N, 3] x) => (float[N, 3] y) {
    e = Erf(d) d = Div(x, root) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)
}"""


def gelu():
    return parse(GELU, root=np.float32(2**0.5), one=np.float32(1), half=np.float32(0.5))


def squares():
    return parse("g (float[N, 3] x) => (float[N, 3] y) { s = Mul(x, x) y = Neg(s) }")


def simplified(model):
    return [(node.type, node.rule) for node in model._compiler.simplified().nodes]


def imported(model):
    return graphkiln.load(model)._compiler.imported()


@rule("Mul(x, x)")
def square(graph, x):
    return graph.add("Pow", x, 2)


def test_a_node_names_the_rule_that_made_it():
    assert simplified(graphkiln.load(gelu())) == [("Gelu", "gelu")]
    assert imported(gelu()).simplify()["gelu"] == 1


def test_a_rule_can_be_switched_off():
    model = graphkiln.load(gelu(), disable=["gelu"])
    assert [kind for kind, _ in simplified(model)] == ["Div", "Erf", "Add", "Mul", "Mul"]
    assert len(model._core.graph().nodes) == 1
    assert (
        len(graphkiln.load(gelu(), disable=["gelu", "fuse-elementwise"])._core.graph().nodes) == 5
    )


@pytest.mark.parametrize("names", [*([name] for name in builtin_names()), builtin_names()])
def test_no_rule_depends_on_another(names):
    model = parse(
        """g (float[1, 4, 6, 6] x) => (y) {
            c = Conv(x, w) r = Relu(c) t = Transpose(v) m = MatMul(r, t) y = Softmax(m)
        }""",
        w=normal(8, 4, 3, 3),
        v=normal(5, 4),
    )
    feeds = {"x": normal(1, 4, 6, 6)}
    expected = graphkiln.load(model, optimize=False).run(feeds)["y"]
    assert_close(graphkiln.load(model, disable=names).run(feeds)["y"], expected)


def test_an_unknown_name_lists_the_known():
    with pytest.raises(graphkiln.InputError, match=r"'gleu'; there are .*gelu"):
        graphkiln.load(gelu(), disable="gleu")


def test_own_rule():
    model = graphkiln.load(squares(), rules=[square])
    assert simplified(model) == [("Pow", "square"), ("Neg", "")]
    assert_close(model.run({"x": X})["y"], -X * X)
    assert simplified(graphkiln.load(squares(), rules=[square], disable="square"))[0][0] == "Mul"


def test_own_rule_reaches_into_bodies():
    model = parse("""g (bool c, float[N, 3] x) => (float[N, 3] y) {
        y = If(c) <then_branch = a () => (p) { p = Mul(x, x) },
                   else_branch = b () => (q) { q = Neg(x) }>
    }""")
    loaded = graphkiln.load(model, rules=[square])
    (branch,) = loaded._compiler.simplified().nodes
    assert [node.type for node in branch.attributes["then_branch"].nodes] == ["Pow"]
    assert_close(loaded.run({"c": np.True_, "x": X})["y"], X * X)


def test_own_pass():
    def clip_products(graph):
        for node in graph.nodes:
            if node.type == "Mul":
                graph.replace(node.outputs[0], graph.add("Clip", node.outputs[0], None, 0.5))

    model = graphkiln.load(squares(), passes=[clip_products])
    assert_close(model.run({"x": X})["y"], -np.minimum(X * X, np.float32(0.5)))


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda g, x: g.add("Cast", x, to=7), "has type float32, but its replacement has int64"),
        (lambda g, x: g.add("Concat", x, x, axis=1), r"but its replacement has \(\?, 6\)"),
        (lambda g, x: g.outputs[0], "is not computed before"),
        (lambda g, x: Graph().constant(X), "belongs to another graph"),
        (lambda g, x: 3, "must return a value"),
    ],
)
def test_a_wrong_rule_is_named(replace, message):
    with pytest.raises(graphkiln.InputError, match=f'rule "<lambda>" at Mul "s": .*{message}'):
        graphkiln.load(squares(), rules=[rule("Mul(x, x)")(replace)])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("Mul(x, Sigmod(x))", "can never match: Sigmod is not an operator"),
        ("y:Gemm(a, b)", "can never match: Gemm"),
        ("Mul(x,", r"malformed .* in 'Mul\(x,'"),
    ],
)
def test_a_pattern_that_cannot_match_is_refused(pattern, message):
    with pytest.raises(graphkiln.InputError, match=f'rule "<lambda>".*{message}'):
        graphkiln.load(squares(), rules=rule(pattern)(lambda graph: None))


def test_rules_that_undo_each_other_are_stopped():
    back = rule("Pow(x, 2)")(lambda graph, x: graph.add("Mul", x, x))
    with pytest.raises(graphkiln.InputError, match="undoing each other"):
        graphkiln.load(squares(), rules=[square, back])


def test_a_cycle_is_refused():
    graph = imported(squares())
    graph.nodes[0].set_input(0, graph.outputs[0])
    with pytest.raises(graphkiln.ModelError, match="depends on its own result"):
        graph.tidy()


def test_handles_outlive_what_they_stand_for():
    graph = imported(gelu())
    first, x = graph.nodes[0], graph.inputs[0]
    inner, root = first.outputs[0], first.inputs[1]
    graph.simplify()
    for use in (lambda: first.type, lambda: inner.shape, lambda: x.graph.add("Neg", root)):
        with pytest.raises(graphkiln.InputError, match="has been removed"):
            use()
    del graph
    gc.collect()
    assert [user.type for user in x.users] == ["Gelu"]


def test_a_pass_cannot_reach_the_loaded_model():
    kept = []
    model = graphkiln.load(squares(), passes=[lambda graph: kept.extend(graph.nodes)])
    with pytest.raises(graphkiln.InputError, match="handed over"):
        kept[0].set_input(0, kept[0].inputs[0])
    assert_close(model.run({"x": X})["y"], -X * X)


def test_a_graph_built_from_nothing():
    graph, w = Graph(), normal(4, 3)
    x = graph.add_input("x", np.float32, ["N", 3])
    weights = graph.constant(w, "w")
    left, right = graph.add(
        "Split", graph.add("Gemm", x, weights, transB=1), axis=1, num_outputs=2, outputs=2
    )
    graph.set_outputs({"y": graph.add("Sub", left, right)})
    assert left.shape == (x.shape[0], 2)
    assert not weights.constant.flags.writeable
    model = from_graph(graph)
    assert model.inputs["x"].shape == ("N", 3)
    assert_close(model.run({"x": X})["y"], X @ (w[:2] - w[2:]).T)
    assert [node.type for node in graph.nodes] == ["Transpose", "MatMul", "Split", "Sub"]


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda g, x: g.add("Nope", x), 'cannot add "Nope"'),
        (lambda g, x: g.add("graphkiln.Elementwise", x), "not supported"),
        (lambda g, x: g.add("Add", x, normal(5)), "do not broadcast"),
        (lambda g, x: g.tidy(), "a rule may only add"),
    ],
)
def test_a_wrong_edit_fails_where_it_is_made(replace, message):
    with pytest.raises(graphkiln.Error, match=message):
        graphkiln.load(squares(), rules=[rule("Mul(x, x)")(replace)])
