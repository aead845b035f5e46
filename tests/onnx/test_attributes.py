"""Attributes that an operator lacks. Run this file to bring the importer's table up to date."""

import functools
import textwrap
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import check, normal, parse, reference, single
from onnxruntime.capi import _pybind_state as runtime

import graphkiln
from graphkiln import _core
from graphkiln.export import kiln
from graphkiln.search.cache import CHOICES

TABLE = Path(__file__).parents[2] / "cpp" / "onnx" / "attribute_table.cpp"
FRAME = """// Written by tests/onnx/test_attributes.py, from the schemas of onnx and ONNX Runtime.

#include "onnx/attribute_table.h"

namespace graphkiln {

std::span<const AttributeRow> attribute_table() {
  // clang-format off
  static constexpr AttributeRow kRows[] = {  // NOLINT(modernize-avoid-c-arrays)
%s  };
  // clang-format on
  return kRows;
}

}  // namespace graphkiln
"""
WITHOUT_SCHEMAS = {
    "AllGather": "axis sizes",
    "Broadcast": "root",
    "Recv": "dataType destination shape source",
    "Send": "destination source",
    "ai.graphkiln.AffineSum": "extents reads reads_image sizes writes writes_image",
    "ai.graphkiln.Attention": (
        "fill grouped left_window may_round right_window scale softcap zero_for_nan "
        "zero_hidden_rows"
    ),
    "ai.graphkiln.CacheUpdate": "axis window",
}
# The tuner's choices, which change only a node's speed.
HINTS = {"Conv": {"block_rows", "winograd_tile"}, "MatMul": {"block_rows"}}
# No schema shows this to Python, so a test tries every operator on ONNX Runtime.
ALLOW_STRAYS = {"Constant", "LayerNormalization", "SimplifiedLayerNormalization"}
ALLOW_STRAYS |= {"Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus"}
ALLOW_STRAYS |= {"Scale", "ScaledTanh"}
LETTERS = {"INT": "i", "FLOAT": "f", "STRING": "s", "TENSOR": "t"}
LETTERS |= {"INTS": "I", "FLOATS": "F", "STRINGS": "S"}


def type_of(schema):
    return f"{schema.domain}.{schema.name}".removeprefix(".")


@functools.cache
def histories():
    """The attributes of the standard's operators and of our others, by the opset of each change."""
    ours = {name for name, *_ in _core.operators()}
    schemas = [schema for schema in runtime.get_all_operator_schema() if type_of(schema) in ours]
    found = defaultdict(dict)
    for schema in schemas + onnx.defs.get_all_schemas_with_history():
        types = {name: LETTERS.get(x.type.name) for name, x in schema.attributes.items()}
        found[type_of(schema)].setdefault(schema.since_version, {}).update(types)
    return {kind: dict(sorted(history.items())) for kind, history in found.items()}


def words(kind):
    """An operator's first form also stands for the opsets before it."""
    history = histories()[kind]
    versions = list(history)
    for name in sorted(set().union(*history.values())):
        places = [place for place, version in enumerate(versions) if name in history[version]]
        first, end = places[0], places[-1] + 1
        assert len(places) == end - first, f"{kind} lost {name}, and got it back"
        since = f">={versions[first]}" if first else ""
        until = f"<{versions[end]}" if end < len(versions) else ""
        letter, *others = {history[versions[place]][name] for place in places}
        typed = f":{letter}" if letter and not others else ""
        yield name if kind in ALLOW_STRAYS else name + since + until + typed
    yield from sorted(HINTS.get(kind, ()))
    if kind in ALLOW_STRAYS:
        yield "*"


def table():
    rows = {kind: " ".join(words(kind)) for kind in histories()} | WITHOUT_SCHEMAS
    lines = []
    for kind, text in sorted(rows.items()):
        start = f'    {{"{kind}", "'
        pieces = textwrap.wrap(text, 95, initial_indent=start, subsequent_indent='        "')
        lines += [' "\n'.join(pieces) + '"},\n'] if text else []
    return FRAME % "".join(lines)


def test_the_table_is_current():
    assert TABLE.read_text() == table(), "run: python tests/onnx/test_attributes.py"


def refusal(load, model):
    try:
        load(model)
    except Exception as error:
        return str(error)
    return ""


def test_every_operator_refuses_a_stray_where_onnx_runtime_does():
    schemas = [x for x in runtime.get_all_operator_schema() if not x.deprecated]
    schemas = [x for x in schemas if type_of(x) in histories() and "training" not in x.domain]
    assert len(schemas) > 500
    for schema in schemas:
        kind, inputs = type_of(schema), [normal(1)] * schema.min_input
        model, feeds = single(kind, *inputs, outputs=max(schema.min_output, 1), stray=1)
        del model.opset_import[:]
        for domain, version in ({"": 18} | {schema.domain: schema.since_version}).items():
            model.opset_import.add(domain=domain, version=version)
        theirs = refusal(functools.partial(reference, feeds=feeds), model)
        ours = refusal(graphkiln.load, model)
        assert ("attribute: stray" in theirs) == (kind not in ALLOW_STRAYS), (kind, theirs)
        has_row = kind in {name for name, *_ in _core.operators()} or any(words(kind))
        assert ('attribute "stray"' in ours) == (has_row and kind not in ALLOW_STRAYS), (kind, ours)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(
    ("opset", "node", "message"),
    [
        (18, "Conv<stride = [2]>(x, x)", '"stride" in opset 18: the nearest is "strides"'),
        (13, "Clip<min = 0.0>(x)", '"min" in opset 13: that became an input in opset 11'),
        (13, "ReduceSum<axes = [0]>(x)", '"axes" in opset 13: that became an input in opset 13'),
        (18, "AveragePool<dilations = [2]>(x)", '"dilations" .*: that came with opset 19'),
        (7, "Add<broadcast = 1>(x, x)", '"broadcast" in opset 7: that was removed in opset 7'),
        (18, "Relu<alpha = 0.1>(x)", '"alpha" in opset 18: it takes none'),
        (18, "MatMul<packed_from = [1]>(x, x)", '"packed_from"'),
        (18, "Broadcast<source = 1>(x)", '"source" .*: the nearest is "root"'),
        (18, "AllReduceSum<root = 1>(x)", '"root" .*: it takes none'),
        (29, "LinearAttention<scales = 1.0>(x, x, x)", 'the nearest is "scale"'),
        (18, "ai.onnx.ml.Binarizer<treshold = 1.0>(x)", 'the nearest is "threshold"'),
        (18, "com.microsoft.FusedMatMul<transa = 1>(x, x)", 'the nearest is "transA"'),
        (18, "Elu<alpha = 1.0, alpha = 2.0>(x)", '"alpha" twice'),
        (18, "Softmax<axis = 1.0>(x)", '"axis" has the wrong type'),
        (18, "Elu<alpha = 1>(x)", '"alpha" has the wrong type: it must be a float'),
        (18, "CumSum<reverse = [1]>(x, x)", '"reverse" .*: it must be an integer'),
    ],
)
def test_the_error_names_the_attribute_and_what_is_right(opset, node, message, optimize):
    model = parse(f"g (float[1, 1, 4] x) => (y) {{ y = {node} }}", opset)
    with pytest.raises(graphkiln.ModelError, match=f'"y": .*{message}'):
        graphkiln.load(model, optimize=optimize)


def test_a_stray_in_a_body_is_refused_at_load():
    text = """g (float[2] x, bool c) => (y) { y = If<
        then_branch = a () => (p) { p = Elu<alfa = 2.0>(x) }, else_branch = b () => (x) {}>(c) }"""
    with pytest.raises(graphkiln.ModelError, match='Elu "p": it has no attribute "alfa"'):
        graphkiln.load(parse(text))


def calling(attributes):
    return parse(
        f"""g (float[2] x) => (y) {{ y = com.microsoft.Mine<{attributes}>(x) }}
        <domain: "com.microsoft", opset_import: ["": 18]>
        Mine<slope>(a) => (b) {{ b = Elu<alfa: float = @slope>(a) }}"""
    )


def test_a_function_is_checked_with_the_attributes_that_it_is_given():
    check(calling("unused = 1"), {"x": normal(2)})
    with pytest.raises(graphkiln.ModelError, match=r'Elu "b" in .*Mine "y": .* "alfa"'):
        graphkiln.load(calling("slope = 2.0"))


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (18, "Softmax<__axis = 0>(x)"),
        (18, "LayerNormalization<packed_from = [1], program = [7], axes = [0]>(x, w)"),
        (12, "LayerNormalization<axis = 0>(x, x)"),
        (18, "SimplifiedLayerNormalization<axis = -1, epsilon = 0.1, num_heads = 2>(x, w)"),
        (9, "Constant<value_floats = [1.0], value_kind = 2>()"),
    ],
)
def test_tolerated_strays_are_dropped(opset, node):
    model = parse(f"g (float[2, 2] x) => (y) {{ y = {node} }}", opset, w=normal(2))
    check(model, {"x": normal(2, 2)})
    graph = _core.Source.of(model.SerializeToString()).graph()
    assert {name for x in graph.nodes for name in x.attributes} <= {"axis", "epsilon", "stash_type"}


def test_the_ml_domain_is_the_newest_if_it_is_not_imported():
    keys = {"keys_int64s": [3], "values_int64s": [4]}
    model, feeds = single("ai.onnx.ml.LabelEncoder", np.array([3, 5]), **keys)
    del model.opset_import[1:]
    check(model, feeds)


def test_a_stored_graph_keeps_the_tuners_choices(tmp_path):
    hints = {name: choices[-1] for name, choices in CHOICES.items()}
    model, _ = single("Conv", normal(1, 8, 9, 9), normal(8, 8, 3, 3), constant=[1], **hints)
    graphkiln.load(model).save(tmp_path / "m.kiln")
    (node,) = graphkiln.load(tmp_path / "m.kiln")._compiler.imported().nodes
    assert node.attributes.items() >= hints.items()


def test_a_stored_graph_keeps_old_attributes_and_loses_strays(tmp_path):
    text = """g (int64[1] i, float[2] x) => (name, y) {
        name = ai.onnx.ml.LabelEncoder<classes_strings = ["a", "b"]>(i)  y = Neg(x) }"""
    model = parse(text)
    model.opset_import[2].version = 1

    def add_stray(graph):
        graph.replace(graph.outputs[1], graph.add("Neg", graph.inputs[1], program=[7]))

    compiler = graphkiln.load(model, passes=[add_stray])._compiler
    with (tmp_path / "m.kiln").open("wb") as file:
        kiln.write(file, compiler, None)
    assert b"program" in (tmp_path / "m.kiln").read_bytes()
    stored = graphkiln.load(tmp_path / "m.kiln")
    assert not any("program" in node.attributes for node in stored._compiler.imported().nodes)
    for loaded in (stored, graphkiln.load(stored.to_onnx())):
        results = loaded.run({"i": [1], "x": [1, 2]})
        assert [x.tolist() for x in results.values()] == [["b"], [-1, -2]]


if __name__ == "__main__":
    TABLE.write_text(table())
