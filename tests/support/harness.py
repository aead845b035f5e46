"""Builds small models, and checks Graphkiln against ONNX Runtime on them."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import graphkiln

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(4)


def parse(text, opset=18, **weights):
    """A model from a graph in ONNX's text syntax. Keyword arguments become initializers."""
    imports = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def single(op_type, *inputs, outputs=1, opset=18, constant=(), **attributes):
    """A model of one node, and its feeds. `constant` lists the inputs that are initializers."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    weights = {f"x{i}": arrays.pop(f"x{i}") for i in constant}
    model = parse("g () => () {}", opset, **weights)
    domain, _, op_type = op_type.rpartition(".")
    results = [f"y{i}" for i in range(outputs)]
    model.graph.node.append(
        onnx.helper.make_node(op_type, names, results, "node", domain=domain, **attributes)
    )
    for name, x in arrays.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, [None] * x.ndim))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    return model, arrays


def fix_shapes(model, feeds):
    """The same model, declaring that its inputs have the shapes of `feeds`."""
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    for value in fixed.graph.input:
        for dim, size in zip(
            value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True
        ):
            dim.dim_value = size
    return fixed


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def codes(dtype, *shape, seed=0):
    """Integers from the whole range of their type."""
    limits = np.iinfo(dtype)
    random = np.random.default_rng([seed, *shape])
    return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(actual, expected, tolerance=1e-5):
    """Floats may differ by `tolerance` of the largest expected value; all else must be equal."""
    if isinstance(expected, list):
        for a, e in zip(actual, expected, strict=True):
            assert_close(a, e, tolerance)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.01)
        np.testing.assert_allclose(actual, expected, 0, tolerance * scale, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def check(model, feeds, expected=None, tolerance=1e-5):
    """Compares both ways of running with `expected`, or with ONNX Runtime.

    Returns the operators that remain after optimization.
    """
    expected = reference(model, feeds) if expected is None else expected
    for optimize in (False, True):
        loaded = graphkiln.load(model, optimize=optimize)
        assert_close(list(loaded.run(feeds).values()), expected, tolerance)
    return loaded._core.operator_types()
