"""Which device a rank takes, on the test plugin, which has two."""

import json

import hidden

SCRIPT = """
import sys
import onnx.parser
import stand_ins
import graphkiln.devices
from graphkiln import distributed

graphkiln.devices.installed_plugin = lambda: graphkiln.devices.Plugin(sys.argv[1])
text = '<opset_import: ["": 18]> g (float[2] x) => (y) { y = Relu(x) }'
source = onnx.parser.parse_model(text)
model = distributed.load(source, device="hidden")
assert model.run({"x": [-1, 2]})["y"].tolist() == [0, 2]
graphkiln.load(source, device="hidden")
distributed.load(source, device="hidden:0")
own = f"hidden:{[0, 1, 0][model.rank]}"
assert stand_ins.opened == [own, own, "hidden:0"], stand_ins.opened
print("done")
"""


def test_ranks_take_the_devices_of_their_host_in_turn(mpiexec, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(hidden.HERE), prepend=":")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HIDDEN_OPERATORS", json.dumps({"only": ["Relu"]}))
    status, output = mpiexec(3, "-c", SCRIPT, hidden.build(tmp_path))
    assert (status, output.count("done")) == (0, 3), output
