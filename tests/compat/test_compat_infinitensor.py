"""The `pyinfinitensor` package, against NumPy and ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
from harness import assert_close, normal, parse, reference, single

import graphkiln
from pyinfinitensor import backend
from pyinfinitensor.onnx import OnnxStub, from_onnx

W = normal(48, 32)


def layer():
    return parse(
        "g (float[n, 48] x) => (float[n, 32] y) { h = MatMul(x, w)  i = Identity(h)  y = Relu(i) }",
        w=W,
    )


def run(stub, **feeds):
    for name, value in feeds.items():
        stub.inputs[name].copyin_numpy(value)
    stub.run()
    return [tensor.copyout_numpy() for tensor in stub.outputs.values()]


def stub_of(model):
    return OnnxStub(model, backend.cpu_runtime())


def test_shapes_change_without_compiling_each_time():
    runtime = backend.CpuRuntime()
    stub = OnnxStub(layer(), runtime)
    assert stub.getShape("y") == [1, 32]
    for batch in (1, 5, 2, 9):
        stub.set_input([[batch, 48]])
        assert stub.tensors["h"].shape() == [batch, 32]
        x = normal(batch, 48)
        assert_close(run(stub, x=x), [np.maximum(x @ W, 0)])
        stub.trim_memory()
    assert (runtime.graph_capture_count(), runtime.graph_cache_size()) == (2, 1)
    runtime.clear_graph_cache()
    assert runtime.graph_cache_size() == 0
    assert stub.get_perf_time() > 0


def test_external_weights_are_read_from_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = layer(), normal(1, 48)
    onnx.save(model, "layer.onnx", save_as_external_data=True, location="./layer.pb")
    assert not model.graph.initializer[0].raw_data
    assert_close(run(stub_of(model), x=x), [np.maximum(x @ W, 0)])


def test_inner_tensors_are_readable_and_weights_writable():
    stub, x = stub_of(layer()), normal(1, 48)
    run(stub, x=x)
    kept = stub.clone_KV(stub.outputs["y"])
    stub.inputs["x"].copyin_float([0.0] * 48)
    assert_close([stub.tensors["h"].copyout_numpy()], [x @ W])
    stub.tensors["w"].copyin_numpy(-W)
    assert_close(run(stub, x=x), [np.maximum(-x @ W, 0)])
    assert_close([kept.copyout_numpy()], [np.maximum(x @ W, 0)])


def test_exports_are_optimized_on_request():
    stub, feeds = stub_of(layer()), {"x": normal(1, 48)}
    for nodes in (3, 2):
        model = stub.to_onnx("name")
        onnx.checker.check_model(model, full_check=True)
        assert (model.graph.name, len(model.graph.node)) == ("name", nodes)
        assert_close(reference(model, feeds), reference(layer(), feeds))
        stub.optimize()


def test_unsorted_nodes_and_shapes_that_depend_on_data():
    model = parse("g (float[4] x) => (y) { y = NonZero(r)  r = Relu(x) }")
    inputs, outputs, handler = from_onnx(model, backend.runtime("cpu", 0))
    assert [op.op_type().id() for op in handler.operators()][:1] == [backend.OpTypeId.Relu]
    inputs["x"].copyin_float([1, -1, 0, 2])
    handler.run_with_graph()
    assert (outputs["y"].shape(), outputs["y"].copyout_int64()) == ([1, 2], [0, 3])


def test_silu_rms_norm_and_stacked_gemm_in_an_old_opset():
    model = parse(
        """g (float[2, 3, 8] x) => (y) {
            a = Silu(x)  b = RMSNorm(a, w)  y = Gemm<transB = 1>(b, x, c)
        }""",
        opset=11,
        w=normal(8),
        c=normal(3),
    )
    x = normal(2, 3, 8)
    a = x / (1 + np.exp(-x))
    b = a / np.sqrt((a * a).mean(-1, keepdims=True) + 1e-6) * normal(8)
    stub, expected = stub_of(model), [b @ x.swapaxes(1, 2) + normal(3)]
    assert_close(run(stub, x=x), expected)
    assert_close(reference(stub.to_onnx("standard"), {"x": x}), expected)


def test_rope_rotates_neighbours():
    stub = stub_of(parse("g (int32[2, 3] p, float[2, 3, 256] x) => (y) { y = RoPE(p, x) }"))
    p, x = np.array([[0, 1, 2], [7, 30, 9]], np.int32), normal(2, 3, 256)
    turns = np.exp(1j * p[..., None, None] * 10000.0 ** (-np.arange(64) / 64))
    expected = (x.view(np.complex64).reshape(2, 3, 2, 64) * turns).astype(np.complex64)
    assert_close(run(stub, p=p, x=x), [expected.view(np.float32).reshape(x.shape)])


def test_attention_fills_its_cache():
    stub = stub_of(
        parse(
            """g (float[2, 3, 5, 8] keys, float[2, 3, 5, 8] values, float[2, 3, 1, 8] q,
                float[2, 3, 1, 8] k, float[2, 3, 1, 8] v, int64[2, 1] p) => (y) {
                y = AttentionKVCache(keys, values, q, k, v, p)
            }"""
        )
    )
    q, k, v = normal(3, 2, 3, 5, 8)
    for p in range(5):
        now, seen = np.s_[:, :, p : p + 1], np.s_[:, :, : p + 1]
        scores = np.exp(q[now] @ k[seen].swapaxes(2, 3) / np.float32(8**0.5))
        results = run(stub, q=q[now], k=k[now], v=v[now], p=np.full((2, 1), p))
        assert_close(results, [scores / scores.sum(-1, keepdims=True) @ v[seen]])
    np.testing.assert_array_equal(stub.inputs["keys"].copyout_numpy(), k)
    with pytest.raises(graphkiln.InputError):
        run(stub, p=np.full((2, 1), 5))


X, C, K = normal(1, 4, 6, 6), normal(4), normal(4, 2, 3, 3)
INDEX = np.array([2, 0])
WINDOW = {"pads": [1, 0, 1, 0], "strides": [2, 1], "dilations": [1, 2]}
POOL = {"kernel_shape": [3, 2], "ceil_mode": 1} | WINDOW
RESIZE = (None, None, None, None, [], [1, 1, 2, 2], [], "linear", "", "floor", "half_pixel")


@pytest.mark.parametrize(
    ("method", "arguments", "op_type", "inputs", "attributes"),
    [
        ("conv", (X, K, None, 1, 0, 2, 1, 1, 2), "Conv", (X, K), WINDOW | {"group": 2}),
        (
            "convTransposed2d",
            (X, K, None, 1, 0, 2, 1, 1, 2, 1, 0),
            "ConvTranspose",
            (X, K),
            WINDOW | {"output_padding": [1, 0]},
        ),
        ("maxPool", (X, None, 3, 2, 1, 2, 1, 0, 2, 1, 1), "MaxPool", (X,), POOL),
        (
            "avgPool",
            (X, None, 3, 2, 1, 2, 1, 0, 2, 1, 1),
            "AveragePool",
            (X,),
            POOL | {"count_include_pad": 1},
        ),
        (
            "matmul",
            (W, W, None, True, False, W[0], backend.ActType.Linear),
            "Gemm",
            (W, W, W[0]),
            {"transA": 1},
        ),
        (
            "batchNormalization",
            (X, None, C, C * C, -C, 2 * C, 0.9, 0.1, False),
            "BatchNormalization",
            (X, -C, 2 * C, C, C * C),
            {"epsilon": 0.1},
        ),
        (
            "layerNormalization",
            (W, W[0], None, W[1], 0.1, -1, 1),
            "LayerNormalization",
            (W, W[0], W[1]),
            {"epsilon": 0.1},
        ),
        (
            "instanceNormalization",
            (X, None, C, -C, 0.1),
            "InstanceNormalization",
            (X, C, -C),
            {"epsilon": 0.1},
        ),
        (
            "lrn",
            (X, None, 1, 0.5, 2, 3),
            "LRN",
            (X,),
            {"alpha": 1.0, "beta": 0.5, "bias": 2.0, "size": 3},
        ),
        ("sub", (X, -X, None), "Sub", (X, -X), {}),
        ("gelu", (X, None), "Gelu", (X,), {}),
        ("leakyRelu", (X, None, 2), "LeakyRelu", (X,), {"alpha": 2.0}),
        ("clip", (X, None, None, 0.5), "Clip", (X, None, np.float32(0.5)), {}),
        ("where", (X, -X, X > 0, None), "Where", (X > 0, X, -X), {}),
        ("gather", (X, INDEX, None, 1), "Gather", (X, INDEX), {"axis": 1}),
        ("reshape", (X, None, [8, 18]), "Reshape", (X, [8, 18]), {}),
        ("squeeze", (X, None, []), "Squeeze", (X,), {}),
        ("reduceMean", (X, None, [1], False), "ReduceMean", (X, [1]), {"keepdims": 0}),
        ("slice", (X, None, [1], [6], [3], [2]), "Slice", (X, [1], [6], [3], [2]), {}),
        ("pad", (X, None, [1, 2], [2]), "Pad", (X, [1, 2], None, [2]), {}),
        (
            "depthToSpace",
            (X, None, 2, "CRD"),
            "DepthToSpace",
            (X,),
            {"blocksize": 2, "mode": "CRD"},
        ),
        (
            "resize",
            (X, None, *RESIZE),
            "Resize",
            (X, None, np.float32([1, 1, 2, 2])),
            {"mode": "linear"},
        ),
    ],
)
def test_the_builder_states_operators_as_onnx_does(method, arguments, op_type, inputs, attributes):
    handler = backend.GraphHandler(backend.cpu_runtime())

    def tensor(array):
        made = handler.tensor(array.shape, onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
        made.copyin_numpy(array)
        return made

    y = getattr(handler, method)(
        *(tensor(a) if isinstance(a, np.ndarray) else a for a in arguments)
    )
    handler.data_malloc()
    handler.run()
    assert_close([y.copyout_numpy()], reference(*single(op_type, *inputs, opset=20, **attributes)))


def test_the_builder_fills_given_tensors():
    handler = backend.GraphHandler(backend.cpu_runtime())
    x, middle = handler.tensor([6], 1), handler.tensor([6], 1)
    small, large = handler.split(middle, None, 0, [1, 2])
    y = handler.concat([large, small], None, 0)
    with pytest.raises(RuntimeError, match=r"gives float32 \[6\], not float32 \[5\]"):
        handler.neg(x, handler.tensor([5], 1))
    assert handler.neg(x, middle) is middle
    x.copyin_float(range(6))
    handler.run()
    assert y.copyout_float() == [-2, -3, -4, -5, 0, -1]


def test_half_precision_passes_as_bits():
    tensor = backend.GraphHandler(backend.cpu_runtime()).tensor([2], onnx.TensorProto.FLOAT16)
    tensor.copyin_float16([0x3C00, 0xC000])
    assert tensor.copyout_numpy().tolist() == [1, -2]
    assert tensor.copyout_float16() == [0x3C00, 0xC000]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda stub: stub.set_input([]),
        lambda stub: stub.set_input([[-1, 48]]),
        lambda stub: stub.set_input([[1, 47]]),
        lambda stub: stub.inputs["x"].copyin_float([1.0]),
        lambda stub: stub.inputs["x"].copyin_numpy(np.zeros((1, 48), np.int32)),
        lambda stub: stub.outputs["y"].copyout_int32(),
        lambda stub: backend.runtime("abacus"),
        lambda stub: stub_of(parse("g () => (a) { a = Neg(b)  b = Neg(a) }")),
    ],
)
def test_misuse_is_an_error(misuse):
    with pytest.raises(graphkiln.Error):
        misuse(stub_of(layer()))


def test_a_model_that_cannot_run_warns_at_import_and_fails_at_run():
    with pytest.warns(UserWarning, match="Mystery"):
        stub = stub_of(parse("g (float[2] x) => (y) { y = Mystery(x) }"))
    with pytest.raises(graphkiln.UnsupportedError, match="Mystery"):
        stub.run()


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Unsqueeze(x)", "Unsqueeze requires constant axes"),
        ('Gemm(x, "")', "Gemm input 1 is required"),
        ("RMSNorm(x)", "RMSNorm input 1 is required"),
        ("Concat<axis = 0>()", "Concat input 0 is required"),
        ("Cast(x)", "Cast requires the attribute to"),
    ],
)
def test_an_incomplete_node_fails_at_import(node, message):
    with pytest.raises(ValueError, match=message) as caught:
        stub_of(parse(f"g (float[2, 2, 2] x) => (y) {{ y = {node} }}"))
    assert isinstance(caught.value, graphkiln.Error)


def test_doctor_names_another_owner_of_the_package(command, tmp_path, monkeypatch):
    record = tmp_path / "pyinfinitensor-0.0.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: pyinfinitensor\nVersion: 0.0.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    findings = json.loads(command("doctor", "--json").out)["findings"]
    (finding,) = (finding for finding in findings if finding["check"] == "pyinfinitensor")
    assert "pip uninstall pyinfinitensor" in finding["remedy"]
