"""`graphkiln inspect`, `profile` and `verify`."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import normal, parse

import graphkiln
from graphkiln.reports import differences, timing
from graphkiln.rewriting import rule

HOSTILE = "</script><img src=x onerror=document.title='taken'>\x1b[31m"


def network():
    model = parse(
        """g (float[n, 16] x) => (float[n, 8] y) {
            [first] h = MatMul(x, w)
            [gate] g = Tanh(h)
            [second] z = MatMul(g, v)
            [last] y = Softmax(z)
        }""",
        w=normal(16, 32),
        v=normal(32, 8),
    )
    model.graph.node[3].name = HOSTILE
    return model


@pytest.fixture
def path(tmp_path):
    onnx.save(network(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def small_peak(monkeypatch):
    monkeypatch.setattr(timing, "_CACHED_PRODUCTS", [(64, 64, 64)])
    monkeypatch.setattr(timing, "_STREAMED_PRODUCT", (1, 64, 64))


def test_inspect_counts_and_plans(command, path):
    report = json.loads(command("inspect", path, "--dim", "n=5", "--memory", "--json").out)
    assert report["inputs"] == [{"name": "x", "type": "float32", "shape": ["n", 16]}]
    assert report["before"]["operators"] == {"MatMul": 2, "Tanh": 1, "Softmax": 1}
    assert report["before"]["parameters"] == 16 * 32 + 32 * 8
    assert report["flops"] == 2 * 5 * report["before"]["parameters"]
    assert report["after"]["nodes"] < 4
    assert report["memory"]["arena"] == graphkiln.load(path).memory_plan({"x": (5, 16)}).arena
    assert "FLOPs: 1,536" in command("inspect", path, "--no-optimize").out
    text = command("inspect", path, "--memory").out
    assert "Parameters: 768" in text and "lower bound" in text and "\x1b" not in text


def test_inspect_lists_what_cannot_run(command):
    onnx.save(parse("g (float[2] x) => (y) { r = Relu(x)  [odd] y = Mystery(r) }"), "m.onnx")
    report = json.loads(command("inspect", "m.onnx", "--json").out)
    assert [row["node"] for row in report["unsupported"]] == ['Mystery "odd"']
    assert report["before"]["nodes"] == 2
    assert 'Mystery "odd"' in command("inspect", "m.onnx", "--html").out


def test_inspect_fails_for_a_device_that_is_absent(command, path):
    status, out, err = command("inspect", path, "--device", "absent")
    assert (status, out) == (1, "") and '"cpu"' in err


def test_inspect_does_without_a_run(command):
    model = parse("g (float[n] x) => (y) { y = Reshape(x, s) }", s=np.array([2, 3]))
    onnx.save(model, "m.onnx")
    outcome = command("inspect", "m.onnx")
    assert outcome.status == 0 and "not run" in outcome.out
    assert command("inspect", "m.onnx", "--memory").status == 1


def test_the_page_is_whole_and_keeps_names_as_text(command, path, small_peak):
    assert command("inspect", path, "--html").status == 0
    page = Path("report.html").read_text()
    assert "<img" not in page and "http:" not in page and "https:" not in page
    report = json.loads(re.search(r'id="report">(.*?)</script>', page)[1])
    assert [node["from"] for node in report["graphs"]["before"]] == [[], [0], [1], [2], [3], [4]]
    assert "</script><img" in report["graphs"]["before"][4]["name"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_every_tab_opens_in_a_browser(command, path, small_peak, tmp_path):
    command("inspect", path, "--html")
    with open("report.html", "a") as page:
        page.write(
            "<script>for (const b of document.querySelectorAll('nav button')) b.click()</script>"
        )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    words = [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "report.html").as_uri()]
    document = subprocess.check_output(["chromium", *flags.split(), *words], text=True, timeout=120)
    main = re.search("<main>(.*)</main>", document, re.DOTALL)[1]
    assert (main.count("<section"), main.count("<canvas")) == (4, 3)
    assert "&lt;img" in main and "<img" not in main


def test_profile_and_trace(command, path, small_peak):
    report = json.loads(command("profile", path, "--dim", "n=4", "--json", "--trace").out)
    first = report["nodes"][0]
    assert (first["node"], first["flops"]) == ('MatMul "first"', 2 * 4 * 16 * 32)
    assert first["gflops"] == pytest.approx(first["flops"] / first["seconds"] / 1e9)
    assert sum(row["share"] for row in report["kernels"]) == pytest.approx(1)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert {event["name"] for event in events} == {row["node"] for row in report["nodes"]}
    assert [e["ts"] for e in events[1:]] == [e["ts"] + e["dur"] for e in events[:-1]]
    text = command("profile", path, "--top", 9).out
    assert "GFLOP/s" in text and "\x1b" not in text


@pytest.mark.parametrize("against", ["unoptimized", "onnxruntime", "cpu"])
def test_verify_agrees(command, path, against):
    outcome = command("verify", path, "--against", against, "--json")
    assert (outcome.status, json.loads(outcome.out)["agrees"]) == (0, True)


@rule("Tanh(x)")
def mistaken(graph, x):
    return graph.add("Sigmoid", x)


@rule("Softmax(x)")
def harmless(graph, x):
    return graph.add("Exp", graph.add("LogSoftmax", x))


@pytest.mark.parametrize("peer", [False, True])
def test_a_difference_is_traced_to_its_node_and_rule(path, peer):
    model = graphkiln.load(path, rules=[harmless, mistaken])
    reference = differences.graphkiln_reference(model, "cpu", optimize=False)
    if peer:
        reference = differences.onnxruntime_reference(path)
    report = differences.compare(model, reference, {"x": normal(3, 16)}, 2e-4)
    assert (report["agrees"], report["rule"], report["first"]["value"]) == (False, "mistaken", "g")


def test_verify_fails_on_a_difference(command):
    """The tuned kernel rounds differently from the portable one."""
    model = parse(
        "g (float[1, 64] x) => (y) { [product] h = MatMul(x, w)  y = Tanh(h) }", w=normal(64, 64)
    )
    onnx.save(model, "m.onnx")
    outcome = command("verify", "m.onnx", "--tolerance", 0)
    assert outcome.status == 1
    assert 'first node to differ is MatMul "product"' in outcome.out
    assert "rule responsible is matmul" in outcome.out
    assert command("verify", "m.onnx", "--tolerance", 1e-4).status == 0


def test_verify_checks_the_weights_of_a_kiln_file(command):
    weights = normal(64, 64)
    graphkiln.load(parse("g (float[1, 64] x) => (y) { y = MatMul(x, w) }", w=weights)).save(
        "m.kiln"
    )
    assert "match their checksums" in command("verify", "m.kiln").out
    assert "Parameters: 4,096" in command("inspect", "m.kiln").out
    data = bytearray(Path("m.kiln").read_bytes())
    data[data.index(weights.tobytes()) + 99] ^= 1
    Path("m.kiln").write_bytes(data)
    outcome = command("verify", "m.kiln")
    assert outcome.status == 1 and "checksum" in outcome.err


def test_inspect_describes_a_refused_model_whose_names_are_not_utf8(command):
    text = "g (float[QQ] xQQ) => (y) { t = Neg(xQQ)  y = OpQQ(t) }"
    Path("m.onnx").write_bytes(parse(text).SerializeToString().replace(b"QQ", b"\xe9n"))
    report = json.loads(command("inspect", "m.onnx", "--json").out)
    assert report["inputs"] == [{"name": r"x\xe9n", "type": "float", "shape": [r"\xe9n"]}]
    assert report["before"]["operators"] == {"Neg": 1, r"Op\xe9n": 1}


def test_branches_nested_deeper_than_protobuf_reads(command):
    proto = parse("g (bool c, float[2] x) => (y0) {}")
    graph = proto.graph
    for depth in range(40):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{depth}"])
        graph, other = (
            node.attribute.add(name=name, type="GRAPH").g for name in ("then_branch", "else_branch")
        )
        graph.output.add(name=f"y{depth + 1}")
        other.node.add(op_type="Abs", input=["x"], output=[other.output.add(name="z").name])
    graph.node.add(op_type="Neg", input=["x"], output=["y40"])
    Path("m.onnx").write_bytes(proto.SerializeToString())
    status, _, err = command("inspect", "m.onnx")
    assert status == 1 and "the onnx package cannot read" in err
    # The estimate of a stage's work visits each node once.
    assert command("shard", "m.onnx", "-n", 2, "--parallel", "pipeline", "-o", "set").status == 0
