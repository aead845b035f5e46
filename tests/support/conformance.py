"""The test cases that ship in the onnx package, and how one is judged."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR, load_model_tests
from onnx.backend.test.runner import Runner

import graphkiln.backend


def node_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return list(load_model_tests(kind="node"))


def model_cases():
    """The simple models and the light ones."""
    cases = [*map(_simple, load_model_tests(kind="simple"))]
    cases += map(_light, load_model_tests(kind="real"))
    return sorted(cases, key=lambda case: case.name)


def _read(path, info):
    if info.type.HasField("sequence_type"):
        return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
    return onnx.load_tensor(path)


def _fed(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    return [x for x in model.graph.input if x.name not in weights]


def _simple(case):
    folder = Path(case.model_dir)
    model = onnx.load(folder / "model.onnx")
    roles = {"input": _fed(model), "output": model.graph.output}
    data_sets = [
        [
            [_read(data / f"{role}_{i}.pb", info) for i, info in enumerate(infos)]
            for role, infos in roles.items()
        ]
        for data in folder.glob("test_data_set*")
    ]
    return dataclasses.replace(case, model=model, data_sets=data_sets)


def _light(case):
    path = Path(DATA_DIR, "light", Path(case.url).name)
    model = onnx.load(path)
    inputs = [Runner.generate_dummy_data(x) for x in _fed(model)]
    expected = onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb"))
    return dataclasses.replace(
        case, name=f"test_{path.stem}", model=model, data_sets=[(inputs, [expected])]
    )


def _plain(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _compare(actual, expected, case):
    # onnx's own comparison would miss a sequence that is too short.
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple), "a sequence was expected"
        assert len(actual) == len(expected), f"{len(actual)} values instead of {len(expected)}"
        for a, e in zip(actual, expected, strict=True):
            _compare(a, _plain(e), case)
    elif expected is None:
        assert actual is None
    else:
        Runner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)


def run_case(case, optimize):
    """Raises unless the results are within the case's own tolerances."""
    prepared = graphkiln.backend.prepare(case.model, optimize=optimize)
    for inputs, expected in case.data_sets:
        _compare(prepared.run([_plain(x) for x in inputs]), expected, case)
