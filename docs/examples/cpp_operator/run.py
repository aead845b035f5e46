"""Uses the C++ operators in this folder: `python run.py build/libdemo.so`."""

import sys

import numpy as np
import onnx.parser

import graphkiln
from graphkiln import custom

operators = custom.load_library(sys.argv[1])
x = np.float32([[1, 9, 2, 8, 3]])
print("direct:", operators["sliding_median"](x).tolist())

model = graphkiln.load(
    onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18, "demo": 1]>
    smooth (float[N, T] x) => (y) {
        medians = demo.sliding_median <window = 3> (x)
        y = demo.accumulate_ <weight = 0.5> (medians, medians)
    }""")
)
print("in a model:", model.run({"x": x})["y"].tolist())
