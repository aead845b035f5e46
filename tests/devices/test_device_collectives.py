from harness import assert_close, normal, parse

import graphkiln
from graphkiln import distributed


def test_a_collective_is_staged_through_the_host(device, counters):
    """In a job of one, which is this process."""
    distributed.init_comm("test", 1, 0)
    text = "g (float[4, 8] x) => (y) { a = Relu(x)  b = AllReduceSum(a)  y = Add(b, x) }"
    model, x = graphkiln.load(parse(text), device=device), normal(4, 8)
    for _ in range(3):  # the later runs are replayed
        counters.uploaded_bytes = counters.downloaded_bytes = 0
        assert_close([model.run({"x": x})["y"]], [x.clip(0) + x], 1e-6)
        assert counters.uploaded_bytes == counters.downloaded_bytes == 2 * x.nbytes
