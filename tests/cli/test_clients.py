"""The worker that serves concurrent clients."""

import numpy as np
import onnx
import pytest
from harness import normal, parse

from graphkiln.benchmark import clients
from graphkiln.benchmark.process import Process


@pytest.mark.parametrize("engine", ["graphkiln", "onnxruntime"])
def test_a_turn_answers_exactly_its_requests(engine, tmp_path):
    onnx.save(parse("g (float[3] x) => (float[3] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    x = normal(3)
    with Process(engine, clients.__file__) as process:
        process.ask("start", engine, {"x": x}, {"path": str(tmp_path / "m.onnx"), "threads": 1})
        for count, requests in ((2, 2), (8, 40)):
            process.ask("admit", count)
            seconds, latencies, outputs = process.ask("turn", requests)
            assert len(latencies) == requests and 0 < max(latencies) <= seconds
            np.testing.assert_array_equal(outputs, [[-x]] * count)
