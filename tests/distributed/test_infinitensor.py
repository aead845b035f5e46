"""InfiniTensor's collectives, from a model and from the graph builder."""

SCRIPT = """
import onnx.parser
from mpi4py import MPI
from pyinfinitensor.onnx import OnnxStub, backend

rank, runtime = MPI.COMM_WORLD.rank, backend.cpu_runtime()
runtime.init_comm("job", 2, rank)

text = '<opset_import: ["": 18]> g (float[2] x) => (y) { y = AllReduceSum(x) }'
stub = OnnxStub(onnx.parser.parse_model(text), runtime)
stub.inputs["x"].copyin_float([rank, 10])
stub.run()
assert stub.outputs["y"].copyout_float() == [1, 20]

handler = backend.GraphHandler(runtime)
x = handler.tensor([1], 1)
handler.send(x, 0, 1, None)
results = [
    handler.recv(None, 0, 1, [1], 1, None),
    handler.allReduceProd(x, None),
    handler.broadcast(x, None, 1),
    *handler.allGather(x, None, 2),
]
x.copyin_float([rank + 3])
handler.run()
assert [result.copyout_float()[0] for result in results] == [3 * rank, 12, 4, 3, 4]
print("done")
"""


def test_collectives_on_two_ranks(mpiexec):
    status, output = mpiexec(2, "-c", SCRIPT)
    assert (status, output.count("done")) == (0, 2), output
