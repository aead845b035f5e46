"""Runs a model on the ranks of a job: mpiexec -n 2 python two_ranks.py MODEL.onnx"""

import sys

import numpy as np

from graphkiln import distributed

model = distributed.load(sys.argv[1], strategy="tensor")
feeds = {
    name: np.ones([size if isinstance(size, int) else 1 for size in spec.shape], spec.dtype)
    for name, spec in model.inputs.items()
}
results = model.run(feeds)
if model.rank == 0:
    for name, value in results.items():
        print(name, value.shape)
