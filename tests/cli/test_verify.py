"""`graphkiln verify` tells a faulty rule from rounding that the model amplifies."""

import json

import numpy as np
import onnx
import pytest
from harness import normal, parse

import graphkiln
from graphkiln.reports import differences, references
from graphkiln.rewriting import rule

FEEDS = {"x": normal(64, 64)}


def layers(between, count=6):
    """Products and activations, each followed by the nodes `between`, from a@ to h@."""
    nodes = "h0 = Identity(x) "
    for i in range(1, count + 1):
        activation = "Tanh" if i < count else "Softsign"
        nodes += f"m{i} = MatMul(h{i - 1}, w)  a{i} = {activation}(m{i}) "
        nodes += between.replace("@", str(i)) + " "
    constants = {"w": normal(64, 64, seed=1) / 2, "step": np.float32(0.0003)}
    return parse(f"g (float[64, 64] x) => (h{count}) {{ {nodes} }}", **constants)


SMOOTH = "h@ = Softmax(a@)"
STEPPED = "s@ = Div(a@, step)  r@ = Round(s@)  h@ = Mul(r@, step)"


@rule("Softsign(x)")
def mistaken(graph, x):
    return graph.add("Div", x, graph.add("Add", graph.add("Abs", x), 1.01))


@rule("Softmax(x)")
def harmless(graph, x):
    return graph.add("Exp", graph.add("LogSoftmax", x))


@pytest.fixture(params=["unoptimized", "onnxruntime"])
def compare(request, tmp_path):
    def run(proto, feeds=FEEDS, **options):
        onnx.save(proto, path := tmp_path / "m.onnx")
        model = graphkiln.load(path, **options)
        is_peer = request.param == "onnxruntime"
        reference = references.OnnxRuntime(path) if is_peer else references.Graphkiln(model)
        return differences.compare(model, reference, feeds, 2e-4)

    return run


@pytest.mark.parametrize("against", ["unoptimized", "onnxruntime", "cpu"])
def test_a_sound_model_agrees(command, against):
    onnx.save(layers(SMOOTH), "m.onnx")
    outcome = command("verify", "m.onnx", "--against", against, "--json")
    assert (outcome.status, json.loads(outcome.out)["agrees"]) == (0, True)
    assert "Running the reference" in outcome.err


def test_onnx_runtime_is_given_a_text_form_as_binary(command):
    onnx.save(layers(SMOOTH), "m.json", save_as_external_data=True, size_threshold=0)
    outcome = command("verify", "m.json", "--against", "onnxruntime", "--json")
    assert (outcome.status, json.loads(outcome.out)["agrees"]) == (0, True)


@pytest.mark.parametrize("batch_bytes", [1, 1 << 28])
def test_a_difference_is_traced_to_its_node_and_rule(compare, monkeypatch, batch_bytes):
    monkeypatch.setattr(differences, "_BATCH_BYTES", batch_bytes)
    report = compare(layers(SMOOTH), rules=[harmless, mistaken])
    assert (report["cause"], report["rule"], report["first"]["value"]) == ("rule", "mistaken", "a6")


def test_amplified_rounding_blames_no_rule(compare):
    report = compare(layers(STEPPED, count=12))
    assert (report["cause"], report["rule"], report["first"]) == ("rounding", None, None)
    assert report["checked"] >= 12 and report["errors"]["h12"] > 1e-2


def test_a_fault_is_found_beneath_larger_rounding(compare):
    report = compare(layers(STEPPED), rules=[mistaken])
    assert (report["cause"], report["rule"]) == ("rule", "mistaken")
    assert report["first"]["error"] < report["errors"]["h6"]


def test_small_faults_that_add_up_are_not_rounding(compare):
    @rule("Sin(x)")
    def slightly_large(graph, x):
        return graph.add("Mul", graph.add("Sin", x), 1.0001)

    # The products keep the layers from fusing into a few nodes with large errors.
    layer = "p{0} = MatMul(h{0}, same)  s{0} = Sin(p{0})  h{1} = Asin(s{0})"
    nodes = " ".join(layer.format(i, i + 1) for i in range(20))
    proto = parse(f"g (float[9] h0) => (h20) {{ {nodes} }}", same=np.eye(9, dtype=np.float32))
    report = compare(proto, {"h0": normal(9) / 9}, rules=[slightly_large])
    assert (report["cause"], report["rule"], report["first"]) == ("rule", "slightly_large", None)


def test_a_fault_in_a_branch_is_found(compare):
    proto = parse(
        """g (float[64, 64] x, bool c) => (y) { h = Tanh(x)
            y = If<then_branch = t () => (float[64, 64] a) { a = Softsign(h) },
                   else_branch = e () => (float[64, 64] b) { b = Neg(h) }>(c) }"""
    )
    report = compare(proto, FEEDS | {"c": np.array(True)}, rules=[mistaken])
    assert (report["rule"], report["first"]["value"]) == ("mistaken", "y")


def test_a_wrong_reference_blames_no_rule():
    class Biased(references.Graphkiln):
        def compute(self, names, feeds, operands):
            results = super().compute(names, feeds, operands)
            return {name: value + (name == "h6") for name, value in results.items()}

    model = graphkiln.load(layers(SMOOTH))
    reference = Biased(model, optimize=True)
    report = differences.compare(model, reference, FEEDS, 2e-4)
    assert (report["cause"], report["rule"], report["first"]["value"]) == ("kernel", None, "h6")


def test_random_numbers_are_no_fault_and_hide_none(compare):
    proto = layers("n@ = RandomNormalLike(a@)  h@ = Max(a@, n@)", count=1)
    proto.graph.output.add(name="a1")
    assert compare(proto)["cause"] == "random"
    assert compare(proto, rules=[mistaken])["rule"] == "mistaken"


def test_rounding_fails_only_a_tolerance_that_was_asked_for(command):
    onnx.save(layers(STEPPED), "m.onnx")
    status, out, err = command("verify", "m.onnx")
    assert status == 0 and "amplifies rounding" in out and "Checking nodes 1 to" in err
    status, out, _ = command("verify", "m.onnx", "--tolerance", 2e-4)
    assert status == 1 and "DIFFER" in out and "amplifies rounding" in out


def test_the_command_names_the_node_and_rule(command, monkeypatch):
    onnx.save(layers(STEPPED), "m.onnx")
    faulty = graphkiln.load("m.onnx", rules=[mistaken])
    monkeypatch.setattr("graphkiln.cli.loading.load_model", lambda _: faulty)
    status, out, _ = command("verify", "m.onnx")
    assert status == 1 and "first node at fault" in out and "rule responsible is mistaken" in out
