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
from graphkiln.reports import contents, timing
from graphkiln.reports.folding import folded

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


def test_profile_leads_with_totals_and_the_costliest(command, path, small_peak):
    lines = command("profile", path, "--top", 1).out.splitlines()
    assert re.fullmatch(r"[\d.]+ ms in 3 steps, on \d+ threads?", lines[0])
    assert lines[4].startswith("node") and lines[6].startswith("The other 2 take")
    rows = command("profile", path, "--all").out.splitlines()[5:8]
    assert [row.split()[0] for row in rows] == ["MatMul", "MatMul", "Softmax"]
    assert "MatMul + Tanh" in rows[0]


ROWS, ROW_BYTES, IDS = 4096, 64 * 4, np.int64([3, 1, 4])


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("[it] y = Gather(table, ids)", 24 + 2 * 3 * ROW_BYTES),
        ("k = Unsqueeze(ids, one)  [it] y = GatherND(table, k)", 24 + 2 * 3 * ROW_BYTES),
        (
            "[it] e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t)",
            24 + 2 * 3 * ROW_BYTES,
        ),
        ("r = Slice(x, zero, one)  w = Expand(r, shape)  [it] y = Neg(w)", (1 + 8) * ROW_BYTES),
    ],
)
def test_a_step_counts_the_bytes_that_it_touches(nodes, expected):
    small = {"zero": np.int64([0]), "one": np.int64([1]), "shape": np.int64([8, 64])}
    text = f"g (int64[3] ids, float[99, 64] x) => (y) {{ {nodes} }}"
    model = graphkiln.load(parse(text, table=normal(ROWS, 64), **small))
    steps = timing.steps_of(model, {"ids": IDS, "x": normal(99, 64)})
    assert [step.bytes for step in steps if '"it"' in step.node] == [expected]


def test_a_rate_beyond_main_memory_is_no_share_of_it():
    peak = timing.Peak(gflops=100, gbytes=10)
    rows = [timing._row(timing.Step("", "", 1, 10**9, n * 10**9), 1, peak) for n in (0, 5, 50)]
    assert [row["of_peak"] for row in rows] == [0.01, 0.5, None]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a p.0.key p.0.value p.1.key p.1.value z", "a p.{0,1}.{key,value} z"),
        (
            "past_key_values.8 past_key_values.9 past_key_values.10 past_key_values.11",
            "past_key_values.{8..11}",
        ),
        ("h1 h2 h4 h8", "h{1,2,4,8}"),
        ("h1 h2 h3", "h1 h2 h3"),
        ("p.0.key p.0.value p.1.key p.2.key", "p.0.key p.0.value p.1.key p.2.key"),
    ],
)
def test_a_folded_name_stands_for_exactly_its_values(names, expected):
    assert [name for name, _ in folded(names.split(), str, type)] == expected.split()


def test_a_cache_folds_though_its_dimensions_are_named_apart():
    rows = [{"name": f"p{i}", "type": "float32", "shape": ("b", f"s{i}", 8)} for i in range(4)]
    rows.append({"name": "p4", "type": "float32", "shape": ("b", "s4", 9)})
    assert [(name, shape) for name, _, shape in contents.value_table(rows)] == [
        ("p{0..3}", "[b, s0 etc., 8]"),
        ("p4", "[b, s4, 9]"),
    ]


def test_the_drawing_names_fusions_and_dimensions():
    model = parse(
        """g (float[b, n, 16] x, float[b, n, 32] other, float[b, past, 32] cache) => (y, z) {
            s = Shape<start = 1, end = 2>(x)  p = Slice(positions, zero, s)
            h = MatMul(x, w)  a = Add(h, p)  o = Add(a, other)  t = Tanh(o)
            y = Concat<axis = 1>(cache, t)
            f = Reshape(x, rows)  z = Slice(f, one, end) }""",
        w=normal(16, 32),
        positions=normal(512, 32),
        **{name: np.int64([n]) for name, n in (("zero", 0), ("one", 1), ("end", 2**62))},
        rows=np.int64([-1, 8]),
    )
    boxes = contents.drawing(graphkiln.load(model)._core.graph())
    shapes = {box.get("computes", box["name"]): box["shape"] for box in boxes}
    assert shapes["MatMul + Add + Add + Tanh"] == "[b, n, 32]"
    assert (shapes["y"], shapes["z"]) == ("[b, n + past, 32]", "[2·b·n − 1, 8]")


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
