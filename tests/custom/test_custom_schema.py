"""Schemas in PyTorch's notation."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphkiln.custom.schema import SchemaError, parse


def names(parameters):
    return [parameter.name for parameter in parameters]


def test_in_place_returns_stand_for_their_arguments():
    schema = parse(
        "norm_(Tensor(a!) x, Tensor scale, Tensor(b!) mean, Tensor(c!) var, float eps)"
        " -> (Tensor(a!), Tensor(b!), Tensor(c!))"
    )
    assert schema.node_type == "custom.norm_"
    assert names(schema.inputs) == ["x", "scale", "mean", "var"]
    assert (names(schema.outputs), schema.fresh) == (["x", "mean", "var"], [])


def test_keywords_defaults_and_named_returns():
    schema = parse(
        "com.acme::top.k(Tensor x, Tensor? mask=None, SymInt k=-1, *, int[2] size=3,"
        " Tensor(s!) seen, float[] w=[1, 2e-1], bool sort=True, str mode='a, b')"
        " -> (Tensor values, Tensor)"
    )
    assert schema.node_type == "com.acme.top"
    defaults = {x.name: x.default for x in schema.attributes}
    assert defaults == {"k": -1, "size": (3, 3), "w": (1.0, 0.2), "sort": True, "mode": "a, b"}
    assert [x.keyword_only for x in schema.arguments] == [False] * 3 + [True] * 5
    assert names(schema.outputs) == ["values", "out1", "seen"]


@pytest.mark.parametrize(
    ("marked", "message"),
    [
        ("f ^Tensor", 'expected "\\("'),
        ("f(^Tenser x) -> Tensor", "the type Tenser is not one of"),
        ("f(Tensor x ^Tensor y) -> Tensor", 'expected "," or'),
        ("f(Tensor x, int ^x) -> Tensor", "the name x is taken"),
        ("f(Tensor x, float ^lambda) -> Tensor", "a keyword of Python"),
        ("f(Tensor x) ^Tensor", 'expected "->"'),
        ("f(Tensor x) -> ^int", "a return must be a Tensor"),
        ("f(Tensor x) -> Tensor(^a!)", "no argument is marked a!"),
        ("f(Tensor(a!) x, Tensor(^a!) y) -> ()", "two arguments are marked a!"),
        ("f(Tensor(a!) x) -> (Tensor(a!), Tensor(^a!))", "returned twice"),
        ("f(Tensor(a^) x) -> Tensor(a)", "cannot be a view"),
        ("f(Tensor^[] xs) -> Tensor", "only int and float come in lists"),
        ("f(Tensor x, int n=^1.5) -> Tensor", "not a default that n can have"),
        ("f(int n=1, Tensor x^) -> Tensor", "x needs a default"),
        ("f(Tensor x, *^) -> Tensor", "expected keyword-only arguments"),
        ("f(Tensor x) -> Tensor y ^z", "expected the end"),
        ("f(Tensor x) -> ()^", "must return a tensor"),
        ("^graphkiln::Elementwise(Tensor x) -> Tensor", "Graphkiln's own"),
        ("onnx::Relu(Tensor(a^!) x) -> ()", "writes nothing in place"),
    ],
)
def test_an_error_points_at_the_place(marked, message):
    with pytest.raises(SchemaError, match=message) as caught:
        parse(marked.replace("^", ""))
    _, line, caret = str(caught.value).split("\n")
    assert (line[2:], caret.index("^") - 2) == (marked.replace("^", ""), marked.index("^"))


@pytest.mark.parametrize("default", ["1" + "0" * 400, "-" * 3000 + "1", "-" * 30000 + "1"], ids=len)
def test_a_vast_default_is_a_schema_error(default):
    with pytest.raises(SchemaError, match="not a default that k can have"):
        parse(f"f(Tensor x, float k={default}) -> Tensor")


@settings(derandomize=True, max_examples=300, database=None)
@given(st.integers(0, 60), st.integers(0, 5), st.text("()[]!?*=,:.-> a1'\0é", max_size=4))
def test_any_edit_parses_or_is_a_schema_error(start, length, insert):
    text = "n::f(Tensor(a!) x, *, int[2] k=[1, 2], str? s='') -> (Tensor y)"
    try:
        assert parse(text[:start] + insert + text[start + length :]).outputs
    except SchemaError as error:
        assert str(error).endswith("^")
