"""Compiled models: saving, loading, and refusing what is damaged or forged."""

import contextlib
import os
import random
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import assert_close, normal, parse, reference

import graphkiln
from graphkiln import _core
from graphkiln._engine import kiln
from graphkiln.export import writer
from graphkiln.rewriting import rule

FORMAT_1 = Path(__file__).with_name("format1.kiln")

LOWERED = {kind for kind, *_ in _core.operators() if kind.startswith("graphkiln.")}
LOWERED -= {kind for kind in LOWERED if kind.startswith("graphkiln.device.")}  # never in a plan


def network():
    """Lowers to each fused operator for real numbers."""
    model = parse(
        """g (float[N, 32, H, W] x, bool flip) => (float[N, T, 8] y, float[1, 1, N, 4] z) {
            a = Conv <pads = [1, 1, 1, 1]> (x, wide, bias) b = Relu(a)
            c = Conv <group = 2, strides = [2, 2]> (b, narrow) d = Conv <group = 8> (c, single)
            e = Reshape(d, rows) k = Tanh(e) t = Transpose <perm = [0, 2, 1]> (e)
            q = MatMul(t, square) s = MatMul(q, k) p = Softmax(s) o = MatMul(p, t)
            y = If(flip) <then_branch = f () => (float[N, T, 8] u) { u = MatMul(o, square) },
                          else_branch = h () => (float[N, T, 8] v) { v = Mul(o, o) }>
            m = ReduceMean(y, one) n = Transpose <perm = [1, 0, 2]> (m)
            "", l = LSTM <hidden_size = 4> (n, lw, lr) "", g = GRU <hidden_size = 4> (l, gw, gr)
            z = RNN <hidden_size = 4> (g, rw, rw)
        }""",
        wide=normal(32, 32, 3, 3) / 16,
        bias=normal(32),
        narrow=normal(8, 16, 2, 2) / 8,
        single=normal(8, 1, 1, 1),
        square=normal(8, 8) / 3,
        rows=[0, 8, -1],
        one=[1],
        lw=normal(1, 16, 8),
        lr=normal(1, 16, 4),
        gw=normal(1, 12, 4),
        gr=normal(1, 12, 4, seed=1),
        rw=normal(1, 4, 4),
    )
    model.metadata_props.add(key="labels", value="a,b")
    return model


def quantized():
    """And to each one for integers."""
    random = np.random.default_rng(0)
    return parse(
        """g (float[N, 32, H, W] x, bool flip) => (y, z, s, u, k, j) {
            a = QuantizeLinear(x, scale, zero) b = DequantizeLinear(a, scale, zero)
            v = DequantizeLinear(w, scale) c = Conv <pads = [1, 1, 1, 1]> (b, v, bias)
            d = QuantizeLinear(c, scale, zero) e = DequantizeLinear(d, scale, zero)
            f = Add(e, b) y = QuantizeLinear(f, scale, zero)
            r = Reshape(x, rows) z = com.microsoft.MatMulNBits
                <K = 32, N = 5, bits = 4, block_size = 16> (r, codes, scales)
            u = com.microsoft.MatMulNBits
                <K = 32, N = 5, block_size = 32, accuracy_level = 4> (r, codes, few_scales)
            q = Reshape(a, rows) s = MatMulInteger(q, m)
            g = GlobalAveragePool(b) h = Mul(b, g) k = QuantizeLinear(h, scale, zero)
            i = Concat <axis = 1> (x, b) j = Conv(i, pointwise)
        }""",
        scale=np.float32(0.05),
        zero=np.int8(3),
        w=random.integers(-9, 9, (32, 32, 3, 3), np.int8),
        bias=normal(32),
        rows=[-1, 32],
        codes=random.integers(0, 256, (5, 2, 8), np.uint8),
        scales=normal(10),
        few_scales=normal(5),
        m=random.integers(-9, 9, (32, 7), np.int8),
        pointwise=normal(4, 64, 1, 1),
    )


def feeds(n=1, side=6):
    return {"x": normal(n, 32, side, side + 2), "flip": np.array(n == 1)}


def results(model, values=None):
    return list(model.run(values or feeds()).values())


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    path = tmp_path_factory.mktemp("kiln") / "m.kiln"
    graphkiln.load(network()).save(path)
    return path.read_bytes()


def sections(data):
    """Read as docs/kiln-format.md says."""
    _, _, count, _, start, _ = struct.unpack_from("<8sIIQQI", data)
    rows = struct.iter_unpack("<8sQQI", data[start : start + 28 * count])
    return {name.rstrip(b"\0").decode(): (at, length) for name, at, length, _ in rows}


def section(data, name):
    at, length = sections(data)[name]
    return data[at : at + length]


def forged(data, version=1, **changed):
    """The file with other sections, and all its checksums right."""
    extents = sections(data)
    for name, payload in changed.items():
        extents[name.replace("_", "-")] = len(data), len(payload)
        data += payload
    table = b"".join(
        struct.pack("<8sQQI", name.encode(), at, length, zlib.crc32(data[at : at + length]))
        for name, (at, length) in extents.items()
    )
    fields = version, len(extents), len(data) + len(table), len(data), zlib.crc32(table)
    header = struct.pack("<8sIIQQI", data[:8], *fields)
    return header + struct.pack("<I", zlib.crc32(header)) + data[40:] + table


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 16]) + data[position + 1 :]


def test_it_gives_the_same_bits_on_any_shape(contents):
    source, compiled = graphkiln.load(network()), graphkiln.load(contents, check_weights=True)
    assert compiled._compiler.plan is not None
    assert (compiled.inputs, compiled.outputs) == (source.inputs, source.outputs)
    assert compiled._core.metadata() == {"labels": "a,b"}
    steps = [[(n.type, n.origin) for n in m._core.graph().nodes] for m in (compiled, source)]
    assert steps[0] == steps[1]
    for values in (feeds(), feeds(3, 9)):
        assert_close(results(compiled, values), results(source, values), tolerance=0)
        assert_close(results(compiled, values), reference(network(), values), 1e-4)


def test_a_file_can_be_saved_over_itself(contents, tmp_path):
    path = tmp_path / "mödel 1.kiln"
    path.write_bytes(contents)
    model = graphkiln.load(path)
    expected = results(model)
    graphkiln.load(path, optimize=False).save(path)
    assert_close(results(model), expected, tolerance=0)
    assert_close(results(graphkiln.load(path)), expected, tolerance=0)


def test_a_weight_that_is_not_packed_is_stored_once(tmp_path):
    table = normal(1000, 64)
    model = parse("g (int64[N] i) => (y) { y = Gather(table, i) }", table=table)
    graphkiln.load(model).save(tmp_path / "m.kiln")
    assert (tmp_path / "m.kiln").stat().st_size < 1.01 * table.nbytes


def test_loading_imports_neither_onnx_nor_the_exporter(contents, tmp_path):
    (tmp_path / "m.kiln").write_bytes(contents)
    script = "import sys, graphkiln; graphkiln.load(sys.argv[1]); sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.kiln"], check=True)


def test_another_instruction_set_lowers_again(contents, tmp_path):
    (tmp_path / "m.kiln").write_bytes(contents)
    script = "import sys, graphkiln; graphkiln.load(sys.argv[1]).save(sys.argv[1])"
    capped = os.environ | {"GRAPHKILN_MAX_ISA": "baseline"}
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.kiln"], check=True, env=capped)
    assert section((tmp_path / "m.kiln").read_bytes(), "plan-key").split()[1] == b"baseline"
    model = graphkiln.load(tmp_path / "m.kiln")
    assert (model._compiler.plan is None) == (_core.instruction_set() != "baseline")
    assert_close(results(model), results(graphkiln.load(contents)), tolerance=0)


def test_another_builds_plan_is_not_even_parsed(contents):
    model = graphkiln.load(forged(contents, plan=b"\xff" * 9, plan_key=b"0123 avx2"))
    assert_close(results(model), results(graphkiln.load(contents)), tolerance=0)


def test_options_start_from_the_plain_graph(contents):
    plain = graphkiln.load(contents, optimize=False)
    assert not any(kind.startswith("graphkiln.") for kind in plain._core.operator_types())
    assert_close(results(plain), results(graphkiln.load(contents)), 1e-4)
    softer = rule("Tanh(x)")(lambda graph, x: graph.add("Atan", x))
    assert "Atan" in graphkiln.load(contents, rules=[softer])._core.operator_types()
    assert graphkiln.load(contents).to_onnx() == graphkiln.load(network()).to_onnx()


def test_what_was_switched_off_stays_off(tmp_path):
    graphkiln.load(network(), disable=["attention"]).save(tmp_path / "m.kiln")
    stale = forged((tmp_path / "m.kiln").read_bytes(), plan_key=b"")
    assert "Softmax" in graphkiln.load(stale)._core.operator_types()


def test_tuning_results_are_carried_and_unknown_sections_ignored(contents, tmp_path):
    graphkiln.load(forged(contents, tuning=b"tiles", later=b"?")).save(tmp_path / "m.kiln")
    assert section((tmp_path / "m.kiln").read_bytes(), "tuning") == b"tiles"


def test_format_1_opens_for_ever():
    """Never write this file again. It holds y = Softmax(Relu(x w + 1)), and -y unless `keep`."""
    model = graphkiln.load(FORMAT_1, check_weights=True)
    assert model.inputs["x"].shape == ("batch", 17)
    x, w = normal(3, 17), np.arange(17 * 16, dtype=np.float32).reshape(17, 16) % 7 / 8
    scores = np.exp(np.maximum(x @ w + 1, 0))
    y = scores / scores.sum(1, keepdims=True)
    assert_close(model.run({"x": x})["y"], y)
    assert_close(model.run({"x": x, "keep": np.False_})["y"], -y)


def test_graphs_are_stamped_with_the_opset_that_the_core_means():
    assert onnx.defs.onnx_opset_version() == writer.NEWEST_OPSET


def test_damage_outside_the_weights_is_refused(contents):
    table = struct.unpack_from("<Q", contents, 24)[0]
    positions = [*range(40), *range(table, len(contents))]
    positions += (at + length // 2 for at, length in sections(contents).values() if length)
    for position in positions:
        with pytest.raises(graphkiln.ModelError, match="damaged" if position >= 8 else None):
            graphkiln.load(flipped(contents, position))
    for length in (8, 39, 40, table, len(contents) - 1):
        with pytest.raises(graphkiln.ModelError, match="truncated"):
            graphkiln.load(contents[:length])


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"mmap": True}])
def test_damaged_weights_are_refused(contents, tmp_path, options):
    for at, length, _ in kiln.EXTENT.iter_unpack(section(contents, "weights")):
        (tmp_path / "m.kiln").write_bytes(damaged := flipped(contents, at + length - 4))
        for source in (damaged, tmp_path / "m.kiln"):
            with pytest.raises(graphkiln.ModelError, match=f"tensor at byte {at} does not match"):
                graphkiln.load(source, **options)


def test_weights_that_a_load_does_not_read_can_go_unchecked(contents, tmp_path):
    first, *_, last = (at for at, *_ in kiln.EXTENT.iter_unpack(section(contents, "weights")))
    (path := tmp_path / "m.kiln").write_bytes(flipped(contents, last))
    model = graphkiln.load(path, check_weights=False)
    assert_close(results(model), results(graphkiln.load(contents)), tolerance=0)
    with pytest.raises(graphkiln.ModelError, match="does not match"):
        model.to_onnx()
    path.write_bytes(flipped(contents, first))
    with pytest.raises(graphkiln.ModelError, match="does not match"):
        graphkiln.load(path, check_weights=False)


def test_a_later_format_asks_for_an_upgrade(contents):
    with pytest.raises(graphkiln.UnsupportedError, match="has format 2"):
        graphkiln.load(forged(contents, version=2))


def test_only_a_plan_may_hold_fused_nodes(contents):
    with pytest.raises(graphkiln.UnsupportedError, match="not supported"):
        graphkiln.load(forged(contents, graph=section(contents, "plan"), plan_key=b""))


def test_weights_cannot_come_from_other_files(contents, tmp_path):
    plan = onnx.ModelProto.FromString(section(contents, "plan"))
    next(t for t in plan.graph.initializer if t.external_data).external_data[0].value = "other"
    (tmp_path / "other").write_bytes(contents)
    (tmp_path / "m.kiln").write_bytes(forged(contents, plan=plan.SerializeToString()))
    with pytest.raises(graphkiln.ModelError, match='the file "other"'):
        graphkiln.load(tmp_path / "m.kiln")


def with_attribute(data, kind, name, value):
    """Sets an attribute of the plan's first fused node of this kind."""
    plan = onnx.ModelProto.FromString(section(data, "plan"))
    node = next(n for n in plan.graph.node if (n.domain, n.op_type) == ("graphkiln", kind))
    target = next((a for a in node.attribute if a.name == name), None) or node.attribute.add()
    target.CopyFrom(onnx.helper.make_attribute(name, value))
    return forged(data, plan=plan.SerializeToString())


@pytest.mark.parametrize(
    ("kind", "name", "value", "message"),
    [
        ("WinogradConv", "tile", 6, "Winograd's algorithm does not apply"),
        ("WinogradConv", "weights_shape", [32, 32, 5, 5], "Winograd's algorithm does not apply"),
        ("WinogradConv", "anchor_inputs", 2, "miscounts its own inputs"),
        ("Conv", "weights_shape", [8, 16, 3, 3], "not packed as its attributes say"),
        ("MatMul", "weights_shape", [8, 64], "not packed as its attributes say"),
        ("Elementwise", "program", [99, 0, -1, -1], "program is malformed"),
        ("Elementwise", "program", [0, 0, 1, -1], "program is malformed"),
        ("Elementwise", "program", [0, 0, -1, -1], "program is malformed"),
        ("Elementwise", "program", [9, -3, -1, -1], "program is malformed"),
        ("Elementwise", "program", [9, -2, -1, -1], "program is malformed"),
        ("Elementwise", "program", [9, 0, -1, -1] * 17, "program is malformed"),
        ("LSTM", "hidden_size", 400, "not packed as its attributes say"),
    ],
)
def test_a_forged_plan_is_refused_on_opening(contents, kind, name, value, message):
    with pytest.raises(graphkiln.ModelError, match=message):
        graphkiln.load(with_attribute(contents, kind, name, value))


def mutate(graph, choose):
    node = choose([node for node in graph.node if node.domain == "graphkiln"])
    names = ["", *(t.name for t in graph.initializer), *(n.output[0] for n in graph.node), "flip"]
    number = choose([-4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 8, 10, 11, 17, 64, 2**40, -(2**63)])
    target = choose(node.attribute or [node.attribute.add(name="unknown", i=1)])
    match choose(range(7)):
        case 0:
            node.input[choose(range(len(node.input)))] = choose(names)
        case 1:
            node.input.append(choose(names))
        case 2:
            node.op_type = choose(sorted(LOWERED)).split(".")[1]
        case 3:
            node.attribute.remove(target)
        case 4 if target.floats:
            del target.floats[0]
        case 4:
            target.ints.append(number)
        case _ if target.ints:
            target.ints[choose(range(len(target.ints)))] = number
        case _:
            target.i = number


def searched():
    """Sums shifted rows, as the search's programs do."""
    model = parse(
        """g (float[1, 32, 6, 8] x, bool flip) => (float[4, 8] y) {
            s = ai.graphkiln.AffineSum <extents = [3, 4, 8], sizes = [4, 8],
                writes = [0, 1, 0, 0, 0, 0, 1, 0],
                reads = [0, 0, 0, 0, 1, 0, 0, 0, 1, 1, 0, -1, 0, 0, 1, 0]> (x)
            y = Tanh(s)
        }"""
    )
    model.opset_import.add(domain="ai.graphkiln", version=1)
    return model


def decoder():
    """Has a tied embedding and a rotary one."""
    return parse(
        """g (float[1, 32, 6, 8] x, bool flip) => (y) {
            size = Abs(x)  ids = Cast<to = 7>(size)  e = Gather(table, ids)
            low, high = Split<axis = -1, num_outputs = 2>(e)
            n = Neg(high)  t = Concat<axis = -1>(n, low)
            a = Mul(e, cos)  b = Mul(t, sin)  r = Add(a, b)
            s = ReduceSum(r, axes)  w = Transpose(table)  y = MatMul(s, w)
        }""",
        table=normal(1100, 16),
        cos=normal(8, 16),
        sin=normal(6, 1, 16),
        axes=[1, 2],
    )


def normalized():
    return parse(
        """g (float[1, 32, 6, 8] x, bool flip) => (y) {
            image = GroupNormalization<num_groups = 4>(x, scale, bias)
            norm = ReduceL2(image, axes)  y = Div(image, norm)
        }""",
        opset=21,
        scale=normal(32),
        bias=normal(32, seed=1),
        axes=[1],
    )


def rounded():
    """Has experts, and layers that are large enough to round their operands."""
    return parse(
        """g (float[1, 32, 6, 8] x, bool flip) => (y) {
            image = Reshape(x, pixels)  c = Conv(image, filters)  rows = Reshape(c, tokens)
            p = MatMul(rows, w)  scores = MatMul(p, router)
            y = com.microsoft.MoE<k = 2>(p, scores, up, , down)
        }""",
        pixels=[1, 64, 4, 6],
        filters=normal(128, 64, 2, 2),
        tokens=[-1, 128],
        w=normal(128, 128),
        router=normal(128, 3),
        up=normal(3, 64, 128),
        down=normal(3, 128, 64),
    )


@pytest.mark.parametrize(
    ("source", "kind", "name", "value", "message"),
    [
        (network, "Conv", "ceil_mode", 1, "cannot have a ceil_mode"),
        (quantized, "IntegerGemm", "ceil_mode", 1, "cannot have a ceil_mode"),
        (quantized, "IntegerGemm", "own_zero", -1, "operands do not give"),
        (quantized, "IntegerGemm", "sum_zero", 256, "operands do not give"),
        (quantized, "IntegerGemm", "operands", 0, "cannot pack weights"),
        (quantized, "MatMulNBits", "operands", 5, "cannot pack weights"),
        (network, "MatMul", "operands", 3, "block_size"),
        (network, "MatMul", "operands", 5, "cannot pack weights"),
        (decoder, "PackedGather", "weights_shape", [1, 2**63 - 1], "cannot pack weights"),
        (decoder, "MatMul", "weights_shape", [1, 2**63 - 1], "cannot pack weights"),
    ],
)
def test_forged_attributes_that_would_overrun(tmp_path, source, kind, name, value, message):
    graphkiln.load(source()).save(tmp_path / "m.kiln")
    data = (tmp_path / "m.kiln").read_bytes()
    with pytest.raises(graphkiln.ModelError, match=message):
        graphkiln.load(with_attribute(data, kind, name, value))


def test_no_forged_plan_crashes(tmp_path):
    covered, choose = {"graphkiln.Fail", "graphkiln.WidenWeights"}, random.Random(0).choice
    sources = [*map(graphkiln.load, (network(), quantized(), searched(), decoder(), normalized()))]
    for source in *sources, graphkiln.load(rounded(), precision="8-bit"):
        source.save(tmp_path / "m.kiln")
        data, ran = (tmp_path / "m.kiln").read_bytes(), 0
        assert_close(results(graphkiln.load(data)), results(source), tolerance=0)
        covered.update(source._core.operator_types())
        for _ in range(800):
            plan = onnx.ModelProto.FromString(section(data, "plan"))
            for _ in range(choose([1, 1, 2, 3])):
                mutate(plan.graph, choose)
            with contextlib.suppress(graphkiln.Error):
                results(graphkiln.load(forged(data, plan=plan.SerializeToString())))
                ran += 1
        assert 0 < ran < 400
    assert covered >= LOWERED


def test_the_commands_write_and_read_it(command, contents):
    onnx.save(network(), "net.onnx")
    assert command("compile", "net.onnx").status == 0
    assert Path("net.kiln").read_bytes() == contents
    assert command("optimize", "net.kiln", "-o", "back.onnx").status == 0
    assert_close(reference(onnx.load("back.onnx"), feeds()), reference(network(), feeds()), 1e-4)
