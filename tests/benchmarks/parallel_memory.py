"""Peak memory on a 2.3 GB model: mpiexec -n N python parallel_memory.py FILE [STRATEGY]

It writes the model, 17 residual MLP blocks of random weights, if FILE is missing. Without a
strategy it runs in one process.
"""

import sys
from pathlib import Path

import numpy as np

import graphkiln

WIDTH, HIDDEN, BLOCKS = 2048, 8192, 17


def write(path):
    import onnx.parser

    steps = "".join(
        f"h{i} = MatMul(x{i}, up{i}) a{i} = Relu(h{i}) d{i} = MatMul(a{i}, down{i}) "
        f"x{i + 1} = Add(x{i}, d{i}) "
        for i in range(BLOCKS)
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g (float[n, {WIDTH}] x0) => (x{BLOCKS}) '
        f"{{ {steps} }}"
    )
    weights = np.random.default_rng(0).standard_normal(WIDTH * HIDDEN, np.float32) / 200
    with open(f"{path}.data", "wb") as data:
        for block in range(BLOCKS):
            for name, shape in (("up", (WIDTH, HIDDEN)), ("down", (HIDDEN, WIDTH))):
                tensor = model.graph.initializer.add(name=f"{name}{block}", dims=shape, data_type=1)
                tensor.data_location = tensor.EXTERNAL
                place = {"location": f"{path.name}.data", "offset": data.tell()}
                for key, value in (place | {"length": weights.nbytes}).items():
                    tensor.external_data.add(key=key, value=str(value))
                data.write(weights.data)
    path.write_bytes(model.SerializeToString())


def main(path, strategy=None):
    if not Path(path).exists():
        write(Path(path))
    if strategy:
        from graphkiln import distributed

        model = distributed.load(path, strategy)
    else:
        model = graphkiln.load(path)
    (result,) = model.run({"x0": np.ones((4, WIDTH), np.float32)}).values()
    status = Path("/proc/self/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    print(f"{strategy or 'one process'}: peak {peak / 1e6:.0f} MB, mean result {result.mean():.6f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
