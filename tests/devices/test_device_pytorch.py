"""`torch.compile` with a device among its options."""

import hidden_operators
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")


def test_a_module_on_the_host_runs_on_the_device(device):
    torch.manual_seed(0)
    net, x = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU()), torch.randn(3, 8)
    fast = torch.compile(net, backend="graphkiln", options={"device": device})
    with torch.no_grad():
        torch.testing.assert_close(fast(x), net(x))
    assert hidden_operators.launched
