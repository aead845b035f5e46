"""ONNX Runtime's interface, judged by making the same calls of the real one."""

import queue
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import assert_close, normal, parse

import graphkiln
import graphkiln.compat.onnxruntime as ort

X = normal(2, 3)


@pytest.fixture
def source():
    model = parse(
        """net (float[batch, 3] x, float[3] bias) => (float[batch, 4] y, int64[batch, 1] top) {
            shifted = Add(x, bias)
            y = MatMul(shifted, w)
            top = ArgMax<axis = 1>(y)
        }""",
        w=normal(3, 4),
        bias=normal(3),
    )
    model.producer_name, model.domain, model.doc_string, model.model_version = "p", "d", "doc", 7
    model.metadata_props.add(key="character", value="a\n窑")
    return model.SerializeToString()


def described(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(value.name, value.type, value.shape) for value in values] for values in lists]


def test_descriptions_match(source):
    ours, theirs = ort.InferenceSession(source), onnxruntime.InferenceSession(source)
    assert described(ours) == described(theirs)
    for field, value in ours.get_modelmeta()._asdict().items():
        assert value == getattr(theirs.get_modelmeta(), field)
    assert ours.get_providers() == ort.get_available_providers() == ["CPUExecutionProvider"]


def test_container_types_match():
    source = parse(
        """g (float[n, 2] x, seq(int64[m]) s, optional(double[1]) o, string[1] t)
            => (seq(map(int64, float)) scores, seq(int64[m]) same) {
            scores = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2]>(x)
            same = Identity(s)
        }"""
    ).SerializeToString()
    assert described(ort.InferenceSession(source)) == described(
        onnxruntime.InferenceSession(source)
    )


@pytest.mark.parametrize("names", [None, [], ["top", "y", "top"]])
@pytest.mark.parametrize("feeds", [{"x": X, "other": None}, {"x": X.tolist(), "bias": X[0]}])
def test_results_match(source, names, feeds):
    expected = onnxruntime.InferenceSession(source).run(names, feeds)
    assert_close(ort.InferenceSession(source).run(names, feeds), expected)


def bound_runs(api, source):
    session, x, y = api.InferenceSession(source), X.copy(), np.zeros((2, 4), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("top")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    results = [*binding.copy_outputs_to_cpu(), y.copy()]

    value = api.OrtValue.ortvalue_from_numpy(x)
    target = api.OrtValue.ortvalue_from_shape_and_type([2, 4], np.float32)
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", target)
    value.update_inplace(-X)
    session.run_with_iobinding(binding)
    (direct,) = session.run_with_ort_values(["y"], {"x": value})
    facts = direct.shape(), direct.data_type(), direct.element_type(), direct.device_name()
    return [*results, target.numpy().copy(), direct.numpy().copy()], facts


def test_binding_matches(source):
    (ours, our_facts), (theirs, facts) = bound_runs(ort, source), bound_runs(onnxruntime, source)
    assert_close(ours, theirs)
    assert our_facts == facts


def test_async_runs_report_results_and_errors(source):
    session, replies = ort.InferenceSession(source), queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *reply: replies.put(reply), "tag")
    results, tag, failure = replies.get(timeout=60)
    assert (tag, failure) == ("tag", "")
    assert_close(results, session.run(["y"], {"x": X}))
    session.run_async(["y"], {}, lambda *reply: replies.put(reply), None)
    assert '"x" is missing' in replies.get(timeout=60)[2]


def test_options_are_followed(source, tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(source, options, [("CUDAExecutionProvider", {})])
    onnx.checker.check_model(options.optimized_model_filepath)
    assert session._model._core.threads() == 1
    assert session.get_inputs()[0].shape == [2, 3]
    with pytest.raises(graphkiln.InputError, match="overridden to 2"):
        session.run(None, {"x": X[:1]})
    with pytest.raises(graphkiln.Error, match="terminate"):
        session.run(None, {"x": X}, ort.RunOptions(terminate=True))


def test_options_without_effect_are_accepted(source):
    def run(api):
        options = api.SessionOptions()
        options.intra_op_num_threads = -1
        options.add_session_config_entry("session.set_denormal_as_zero", "0")
        options.add_session_config_entry("session.allow_released_opsets_only", "0")
        options.add_session_config_entry(
            "optimization.disable_specified_optimizers", "NchwcTransformer"
        )
        providers = [("CPUExecutionProvider", {"enable_cpu_mem_arena": "0"})]
        x = api.OrtValue.ortvalue_from_numpy(X, "cpu", 0, vendor_id=-1)
        return api.InferenceSession(source, options, providers).run(None, {"x": x})

    assert_close(run(ort), run(onnxruntime))
    ort.SessionOptions().add_session_config_entry("session.set_denormal_as_zero", "1")


@pytest.mark.parametrize("as_capsule", [False, True])
def test_dlpack_shares_memory(as_capsule):
    value = ort.OrtValue.from_dlpack(X.__dlpack__() if as_capsule else X)
    assert (value.data_ptr(), value.shape()) == (X.ctypes.data, [2, 3])
    with pytest.raises(graphkiln.InputError, match="DLPack"):
        ort.OrtValue.from_dlpack("text")


def test_a_model_in_memory_is_told_the_folder_of_its_data(source, tmp_path):
    path, model = tmp_path / "m.onnx", onnx.ModelProto.FromString(source)
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    options = ort.SessionOptions()
    entry = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(entry, str(tmp_path))
    expected = onnxruntime.InferenceSession(source).run(None, {"x": X})
    assert_close(ort.InferenceSession(path.read_bytes(), options).run(None, {"x": X}), expected)
    with pytest.raises(graphkiln.ModelError, match="outside the model's folder"):
        ort.InferenceSession(path.read_bytes().replace(b"data", b"../x"), options)


@pytest.mark.parametrize("is_external", [False, True])
def test_options_replace_initializers(source, is_external, tmp_path):
    path, weights = tmp_path / "m.onnx", normal(3, 4, seed=1)
    model = onnx.ModelProto.FromString(source)
    onnx.save(model, path, save_as_external_data=is_external, size_threshold=0)

    def run(api, weights):
        options, value = api.SessionOptions(), api.OrtValue.ortvalue_from_numpy(weights)
        if is_external:
            options.add_external_initializers(["w"], [value])
        else:
            options.add_initializer("w", value)
        return api.InferenceSession(path, options).run(["y"], {"x": X})

    assert_close(run(ort, weights), [(X + normal(3)) @ weights])
    with pytest.raises(graphkiln.InputError, match="cannot be float32 of shape"):
        run(ort, weights[:2])


@pytest.mark.parametrize(
    "call",
    [
        lambda: ort.SessionOptions().add_session_config_entry("session.save_model_format", "ORT"),
        lambda: ort.SessionOptions().add_session_config_entry("session.something_new", "1"),
        lambda: ort.SessionOptions().register_custom_ops_library("ops.so"),
        lambda: ort.RunOptions().add_active_adapter(None),
        lambda: ort.OrtValue.ortvalue_from_numpy(X, "cuda"),
        lambda: ort.InferenceSession(b"", something_new=True),
        lambda: ort.InferenceSession(b"", providers=[("CPUExecutionProvider", {"new": 1})]),
        lambda: ort.InferenceSession(b"", None, ["CPUExecutionProvider"], [{"new": 1}]),
        lambda: ort.OrtDevice.make("cuda", 0),
        lambda: ort.set_seed(1),
    ],
)
def test_what_could_change_results_is_refused(call):
    with pytest.raises(graphkiln.UnsupportedError):
        call()


def test_devices_and_allocators_are_described_alike(source):
    def described(api):
        kinds = api.OrtAllocatorType.ORT_ARENA_ALLOCATOR, api.OrtMemType.DEFAULT
        info = api.OrtMemoryInfo("Cpu", kinds[0], 0, kinds[1])
        api.create_and_register_allocator(info, api.OrtArenaCfg(0, -1, -1, -1))
        arena = {"arena_extend_strategy": "kSameAsRequested"}
        session = api.InferenceSession(source, providers=[("CPUExecutionProvider", arena)])
        device = api.OrtDevice.make("cpu", 0)
        numbers = device.device_id(), device.device_type(), *map(int, kinds)
        return info.name, numbers, session.end_profiling(), callable(api.SessionIOBinding)

    assert described(ort) == described(onnxruntime)


def test_install_serves_other_libraries(source):
    script = """if True:
        import importlib.metadata, importlib.util, sys
        sys.modules["onnxruntime"] = None  # as if it were not installed
        import graphkiln.compat.onnxruntime as ours
        ours.install()
        ours.install()
        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import EngineError, InvalidArgument
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        assert TypeHelper.ort_type_to_numpy_type("tensor(float)").__name__ == "float32"
        assert importlib.util.find_spec("onnxruntime")
        assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
        for line in (
            "from onnxruntime import quantization",
            "import onnxruntime.tools.symbolic_shape_infer",
            "from onnxruntime.transformers import optimizer",
        ):
            try:
                exec(line)
                sys.exit(line)
            except ImportError as error:
                assert "precision" in str(error), error
        session = onnxruntime.InferenceSession(sys.stdin.buffer.read())
        try:
            session.run(None, {})
        except EngineError:
            sys.exit("it stands for other faults")
        except InvalidArgument:
            print(type(session).__module__, session.run(["y"], {"x": [[1, 2, 3]]})[0].shape)
    """
    printed = subprocess.check_output([sys.executable, "-c", script], input=source)
    assert printed == b"graphkiln.compat.onnxruntime.session (1, 4)\n"


def test_the_real_tools_work_after_install(tmp_path):
    model = parse("g (float[n, 64] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(64, 8))
    onnx.save(model, tmp_path / "m.onnx")
    script = """if True:
        import numpy as np, onnx
        import graphkiln.compat.onnxruntime as ours
        ours.install()
        import onnxruntime
        from onnxruntime import quantization
        from onnxruntime.capi._pybind_state import quantize_matmul_4bits
        from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed
        from onnxruntime.transformers.float16 import convert_float_to_float16

        feeds = {"x": np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)}
        class Samples(quantization.CalibrationDataReader):
            left = [None, feeds]
            def get_next(self):
                return self.left.pop()

        quantization.quantize_dynamic("m.onnx", "dynamic.onnx")
        quantization.quantize_static("m.onnx", "static.onnx", Samples())
        model = onnx.load("m.onnx")
        make_dim_param_fixed(model.graph, "n", 2)
        onnx.save(convert_float_to_float16(model, keep_io_types=True), "half.onnx")
        assert onnxruntime.InferenceSession is ours.InferenceSession
        (exact,) = onnxruntime.InferenceSession("m.onnx").run(None, feeds)
        for name in ("dynamic.onnx", "static.onnx", "half.onnx"):
            (y,) = onnxruntime.InferenceSession(name).run(None, feeds)
            assert 0 < abs(y - exact).max() < 0.05 * abs(exact).max(), name
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_install_refuses_when_it_is_too_late():
    with pytest.raises(graphkiln.InputError, match="already imported"):
        ort.install()
