"""What each rank runs: `mpiexec -n N python ranks.py FUNCTION [ARGUMENT...]`."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import networks
import numpy as np
import onnx
import pytest
from networks import build, noise

import graphkiln
from graphkiln import distributed
from graphkiln.export import standard


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        pairs = [(actual[name], value)]
        for a, e in zip(*pairs[0], strict=True) if isinstance(value, list) else pairs:
            np.testing.assert_allclose(a, e, rtol=1e-5, atol=1e-5, strict=True, err_msg=name)


def agreement():
    for network in networks.ALL:
        source, feeds = network()
        alone = graphkiln.load(source, optimize=False)
        other = {name: x[::-1] if x.ndim else x for name, x in feeds.items()}
        for strategy, optimize in [("tensor", True), ("tensor", False), ("pipeline", True)]:
            model = distributed.load(source, strategy, optimize=optimize)
            assert model.inputs == alone.inputs and list(model.outputs) == list(alone.outputs)
            batches = [feeds, other, feeds]
            for results, batch in zip(model.run_many(batches), batches, strict=True):
                assert_same(results, alone.run(batch))
            last = list(alone.outputs)[-1]
            assert_same(model.run(feeds, last), alone.run(feeds, last))


def sessions():
    source, feeds = networks.decoder()
    state = {"present_k": "past_k", "present_v": "past_v"}
    divided, alone = distributed.load(source).session(state), graphkiln.load(source).session(state)
    for step in (feeds, {"ids": feeds["ids"][:, :1]}, None, {"ids": feeds["ids"]}):
        if step is None:
            divided.reset()
            alone.reset()
        else:
            assert_same(divided.run(step), alone.run(step))
    model = distributed.load(source)
    usual = model.session()
    usual.run({"ids": np.tile(feeds["ids"], 2)})
    usual.truncate(alone.length)
    assert usual.length == alone.length > 0
    assert_same(usual.run({"ids": feeds["ids"]}), alone.run({"ids": feeds["ids"]}))
    usual.truncate(1 + (model.rank == 1))
    with pytest.raises(graphkiln.InputError, match="out of step"):
        usual.run({"ids": feeds["ids"]})
    with pytest.raises(graphkiln.UnsupportedError, match="cannot be pickled"):
        pickle.dumps(divided)
    with pytest.raises(graphkiln.UnsupportedError, match="not divided alike"):
        distributed.load(source).session({"logits": "past_k"})


def parallel_branches():
    """Uneven shares tempt each rank to run the branches in its own order."""
    text = """g (float[8, 32] x) => (y) {
        a = MatMul(x, a1)  h = Reshape(a, heads)  s = Softmax(h)  f = Reshape(s, flat)
        left = MatMul(f, a2)  b = MatMul(x, b1)  r = Relu(b)  right = MatMul(r, b2)
        y = Sub(left, right) }"""
    shapes = {"a1": (32, 192), "a2": (192, 32), "heads": [8, 3, 64], "flat": [8, 192]}
    feeds = {"x": noise(8, 32)}
    for width in (192, 256, 320, 384):
        source = build(text, b1=(32, width), b2=(width, 32), **shapes)
        assert_same(distributed.load(source).run(feeds), graphkiln.load(source).run(feeds))


def regrouped_rows():
    text = """g (float[a, 4] x, float[c, 4] z) => (y) { h = MatMul(x, w)  s = Shape<end = 1>(z)
        t = Concat<axis = 0>(s, k)  q = Reshape(h, t)  y = Add(q, z) }"""
    source, feeds = build(text, w=(4, 8), k=[4]), {"x": noise(3, 4), "z": noise(6, 4)}
    assert_same(distributed.load(source).run(feeds), graphkiln.load(source).run(feeds))


def changed_leading_sizes():
    source, feeds = networks.respelt()
    folder = f"set-{distributed.init_comm()}"
    models = [distributed.load(source, optimize=optimize) for optimize in (True, False)]
    distributed.shard(source, folder, models[0].ranks)
    for model in (*models, distributed.load(folder)):
        with pytest.raises(graphkiln.InputError, match="to keep its leading sizes"):
            model.run(feeds | {"z": noise(3)})
        assert_same(model.run(feeds), graphkiln.load(source).run(feeds))


def files_of_another_set():
    rank, source = distributed.init_comm(), networks.mlp()[0]
    for strategy in ("tensor", "pipeline"):
        folder = Path(f"{strategy}-{rank}")
        distributed.shard(source, folder, distributed.job.joined().size, strategy)
        manifest = folder / "shards.json"
        fields = json.loads(manifest.read_text().replace('"y"', '"scores"'))
        del fields["seal"]
        manifest.write_text(json.dumps(fields))
        with pytest.raises(graphkiln.ModelError, match='lack the output "scores"'):
            distributed.load(folder)


def misplaced_files():
    """Each of these files would run: the shares have the same shapes."""
    rank, ranks = distributed.init_comm(), distributed.job.joined().size
    text = "g (float[1, 4] x) => (y) { y = MatMul(x, w) }"
    ours, theirs = Path(f"ours-{rank}"), Path(f"theirs-{rank}")
    distributed.shard(build(text, w=noise(4, 600)), ours, ranks)
    distributed.shard(build(text, w=-noise(4, 600)), theirs, ranks)
    with pytest.raises(graphkiln.InputError, match="out of step"):
        distributed.load(theirs if rank == 1 else ours)
    for stray in (ours / "rank-0.onnx", theirs / "rank-1.onnx"):
        shutil.copy(stray, ours / "rank-1.onnx")
        with pytest.raises(graphkiln.ModelError, match=r"rank-1\.onnx.* belongs to another"):
            distributed.load(ours)


def damaged_files():
    standard.LARGEST_INLINE_WEIGHTS = 0  # as for a model of several gigabytes
    rank, ranks = distributed.init_comm(), distributed.job.joined().size
    source = build("g (float[1, 4] x) => (y) { y = MatMul(x, w) }", w=(4, 1200))
    folder, feeds = Path(f"damaged-{rank}"), {"x": noise(1, 4)}
    distributed.shard(source, folder, ranks)
    data, graph = folder / "rank-1.onnx.data", folder / "rank-1.onnx"
    for path, damage in [
        (data, lambda _: (folder / "rank-0.onnx.data").read_bytes()),
        (data, lambda good: good[:2000] + bytes(4) + good[2004:]),
        (data, lambda good: good[:-1]),
        (graph, lambda good: good.replace(b"MatMul", b"Concat")),
    ]:
        good = path.read_bytes()
        path.write_bytes(damage(good))
        with pytest.raises(graphkiln.ModelError, match=f'{path.name}" is damaged'):
            distributed.load(folder)
        path.write_bytes(good)
    assert_same(distributed.load(folder).run(feeds), graphkiln.load(source).run(feeds))
    data.unlink()
    with pytest.raises(graphkiln.ModelError, match=f'lacks "{data.name}"'):
        distributed.load(folder)


def differing_models():
    rank = distributed.init_comm()
    text = """g (float[1, 4] x, bool c, float[1] d = {%d}) => (y) { h = MatMul(x, w)
        y = If<then_branch = a () => (p) { p = Elu<alpha = %d.0>(h) },
               else_branch = b () => (q) { q = Add(d, v) }>(c) }"""
    path = Path(f"model-{rank}.onnx")
    for changed in range(4):
        default, alpha, w, v = (1 + (rank == 1 and place == changed) for place in range(4))
        weights = {"w": noise(4, 600), "v": noise(1, 600)}
        weights["w"][3, 599], weights["v"][0, 0] = w, v
        source = build(text % (default, alpha), **weights)
        onnx.save(source, path, save_as_external_data=True, location=f"{changed}-{rank}.data")
        for strategy in ("tensor", "pipeline"):
            with pytest.raises(graphkiln.InputError, match="nodes and weights with checksum"):
                distributed.load(path, strategy)


def one_element_differs():
    source = build("g (float[n] x) => (y) { y = Neg(x) }")
    for strategy, optimize in [("tensor", True), ("tensor", False), ("pipeline", True)]:
        model = distributed.load(source, strategy, optimize=optimize)
        for place in (1, 500_000, 999_999):
            x = np.zeros(2_000_000, np.float32)[:: 2 if model.rank else 1][:1_000_000]
            assert not model.run({"x": x})["y"].any()
            x[place] = model.rank == 1
            with pytest.raises(graphkiln.InputError, match='out of step: rank 0 has input "x"'):
                model.run({"x": x})


def sessions_out_of_step():
    """Only the last rank divides by zero, and nothing travels, so the others finish."""
    text = """g (int64[1, 2] x, int64[1] n) => (y, m) {
        h = MatMul(x, w)  y = Div(h, h)  m = Add(n, one) }"""
    model = distributed.load(build(text, w=[[1, 1, 1], [1, 1, -1]], one=[1]))
    session, other, good = model.session({"m": "n"}), model.session({"m": "n"}), {"x": [[2, 1]]}
    with pytest.raises(graphkiln.InputError, match="out of step"):
        (other if model.rank == 1 else session).run(good)
    with pytest.raises(graphkiln.InputError, match="zero"):
        session.run({"x": [[1, 1]]})
    with pytest.raises(graphkiln.InputError, match="reset"):
        session.run(good)
    session.reset()
    assert session.run(good)["y"].tolist() == [[1, 1, 1]]
    if model.rank == 1:
        session.reset()
    with pytest.raises(graphkiln.InputError, match="out of step"):
        session.run(good)


def one_rank_has_a_bad_input():
    """The error comes before the exchange or after it, and the next run pairs up rightly."""
    rank = distributed.init_comm()
    text = "g (int64[1] x, int64[1] d) => (y) { top = AllReduceMax(x)  y = Div(top, d) }"
    model = graphkiln.load(build(text))
    for run in (model.run, model.session({}).run):
        for change, message in [({"x": [1, 2]}, "has shape"), ({"d": [0]}, "zero")]:
            with pytest.raises(graphkiln.InputError, match=message):
                run({"x": [9], "d": [1]} | (change if rank == 1 else {}))
            assert run({"x": [-rank], "d": [1]}, timeout=None if rank else 600)["y"] == 0


def a_plain_session_gets_ahead():
    """Rank 1 fails after the last exchange, when the others have all but finished."""
    rank = distributed.init_comm()
    text = """g (int64[1] n, int64[1] d) => (y, m) {
        top = AllReduceMax(n)  y = Div(top, d)  m = Add(y, d) }"""
    session, good = graphkiln.load(build(text)).session({"m": "n"}), {"d": [1]}
    with pytest.raises(graphkiln.InputError, match="zero"):
        session.run({"d": [rank - 1]})
    for _ in range(2):
        with pytest.raises(graphkiln.InputError, match="reset"):
            session.run(good)
    session.reset()
    assert [session.run(good)["y"] for _ in range(2)] == [0, 1]


def differing_lists():
    model = distributed.load(build("g (float[2] x) => (y) { y = Neg(x) }"))
    with pytest.raises(graphkiln.Error, match="checksum"):
        model.run({"x": [1.0, float(model.rank)]})


def random_draws():
    from mpi4py import MPI

    text = "g (float[2, 4] x) => (y) { r = RandomNormalLike(x)  y = Add(x, r) }"
    y = distributed.load(build(text)).run({"x": noise(2, 4)})["y"]
    assert len(set(MPI.COMM_WORLD.allgather(y.tobytes()))) == 1


def operators():
    rank = distributed.init_comm("test", 3)
    text = """g (T[n] x) => (sum, prod, min, max, avg, a, b, c, root, hack) {
        sum = AllReduceSum(x)  prod = AllReduceProd(x)  min = AllReduceMin(x)
        max = AllReduceMax(x)  avg = AllReduceAvg(x)  a, b, c = AllGather(x)
        root = Broadcast<root = 1>(x)
        hack = ReduceSum<communicator = 0, noop_with_empty_axes = 1>(x) }"""
    for kind, dtype in [("float", np.float32), ("float16", np.float16), ("int32", np.int32)]:
        x = np.array([[1, -2], [2, 5], [6, 3]], dtype)
        results = graphkiln.load(build(text.replace("T[", f"{kind}["))).run({"x": x[rank]})
        expected = [[9, 6], [12, -30], [1, -2], [6, 5], [3, 2], *x, x[1], [9, 6]]
        np.testing.assert_array_equal([*results.values()], np.array(expected, dtype), strict=True)

    text = """g (float[2] x) => (y) { sent = Send<source = 0, destination = 2>(x)
        y = Recv<source = 0, destination = 2, shape = [2], dataType = 1>() }"""
    source = build(text)
    del source.graph.node[0].output[:]
    y = graphkiln.load(source).run({"x": np.float32([rank + 1, 7])})["y"]
    assert y.tolist() == ([1, 7] if rank == 2 else [0, 0])

    for node, message in [
        ("y, z = AllGather(x)", "2 outputs in a job of 3"),
        ("y = Broadcast<root = 3>(x)", "names rank 3"),
        ("y = AllReduceSum(x)", "out of step"),
    ]:
        with pytest.raises(graphkiln.Error, match=message):
            graphkiln.load(build(f"g (float[n] x) => (y) {{ {node} }}")).run({"x": noise(rank + 1)})
    with pytest.raises(graphkiln.InputError, match="mpiexec -n 2"):
        distributed.init_comm("test", 2, rank)


def bad_inputs():
    source, good = networks.decoder()
    expected = graphkiln.load(source).run(good)
    for strategy in ("tensor", "pipeline"):
        model = distributed.load(source, strategy)
        for change, message in [
            ({"ids": np.full((2, 3), 11)}, "11"),
            ({"ids": good["ids"].astype(np.float64)}, "has type float64"),
            ({"past_k": noise(2, 4, 5, 4)}, r"has shape \(2, 4, 5, 4\)"),
            ({"past_v": None}, "past_v.* is missing"),
            ({"past_v": noise(3, 3, 5, 4)}, "past_v"),
            ({"typo": 1}, 'no input "typo"'),
        ]:
            with pytest.raises(graphkiln.InputError, match=message):
                model.run_many([good, good | change, good])
            with pytest.raises(graphkiln.InputError, match=r"out of step|typo"):
                model.run(good | change if model.rank == 1 else good)
        with pytest.raises(graphkiln.InputError, match='no output "0"'):
            model.run(good, outputs=0)
        assert_same(model.run(good), expected)
    with pytest.raises(graphkiln.ModelError, match="absent"):
        distributed.load("absent.onnx" if model.rank == 1 else source)
    with pytest.raises(graphkiln.InputError, match="out of step"):
        distributed.load(source, "pipeline" if model.rank == 1 else "tensor")


def one_share_fails():
    """Only the last rank's columns divide by zero."""
    text = """g (int64[1, 2] x) => (y) { h = MatMul(x, w)  d = Div(h, h)  y = MatMul(d, v) }"""
    source = build(text, w=[[1, 1, 1], [1, 1, -1]], v=[[1], [1], [1]])
    model = distributed.load(source)
    with pytest.raises(graphkiln.InputError, match="zero"):
        model.run({"x": np.array([[1, 1]])})
    assert model.run({"x": np.array([[2, 1]])})["y"] == 3


def healthy():
    for scenario in (agreement, parallel_branches, regrouped_rows, sessions, random_draws):
        scenario()
    for scenario in (bad_inputs, differing_lists, one_share_fails, files_of_another_set):
        scenario()
    for scenario in (damaged_files, differing_models, one_element_differs, sessions_out_of_step):
        scenario()
    misplaced_files()
    changed_leading_sizes()
    one_rank_has_a_bad_input()
    a_plain_session_gets_ahead()


def trouble(how):
    source, feeds = networks.mlp()
    model = distributed.load(source)
    take = "g () => (y) { y = Recv<source = 1, destination = 0, shape = [2], dataType = 1>() }"
    if how == "cannot_send":
        send = "g (float[2] x) => (y) { y = Send<source = 1, destination = 0>(x) }"
        with contextlib.suppress(graphkiln.Error):
            graphkiln.load(build(send if model.rank else take)).run({})
        return
    if how == "sends_another_type":
        send = "g (int32[2] x) => (y) { y = Send<source = 1, destination = 0>(x) }"
        graphkiln.load(build(send if model.rank else take)).run({"x": [1, 2]} if model.rank else {})
        return
    if model.rank == 1:
        if how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "raises":
            raise KeyError("the caller's own bug")
        return
    if how == "never_sends":
        graphkiln.load(build(take)).run({})
    model.run(feeds)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
