"""Batch normalization that updates its input and both running statistics in place."""

import numpy as np
import onnx.parser

import graphkiln
from graphkiln import custom

norm_ = custom.define(
    "demo::norm_(Tensor(a!) x, Tensor scale, Tensor(b!) mean, Tensor(c!) var, float eps, *,"
    " float momentum=0.1) -> (Tensor(a!), Tensor(b!), Tensor(c!))"
)


@norm_.shape_rule
def check(x, scale, mean, var):
    _, channels = x.shape
    for (length,) in (scale.shape, mean.shape, var.shape):
        custom.same(length, channels, "the numbers of channels")


@norm_.kernel(applies=lambda x: x.dtype == np.float32)
def normalize(x, scale, mean, var, eps, momentum):
    batch_mean, batch_var = x.mean(0), x.var(0)
    mean += momentum * (batch_mean - mean)
    var += momentum * (batch_var - var)
    x -= batch_mean
    x *= scale / np.sqrt(batch_var + eps)


batch = np.float32([[1, 10], [3, 30]])
scale = np.float32([1, 2])

# A direct call returns the very arrays that it was given.
x, mean, var = batch.copy(), np.zeros(2, np.float32), np.ones(2, np.float32)
results = norm_(x, scale, mean, var, 0.0)
print("same arrays:", [a is b for a, b in zip(results, (x, mean, var), strict=True)])
print("direct:", x.tolist(), mean.round(3))

# In a graph, the operator overwrites the doubled batch, which nothing else needs. The statistics
# are the session's state, so it updates those where they lie too.
model = graphkiln.load(
    onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18, "demo": 1]>
    layer (float[N, 2] x, float[2] scale, float[2] mean, float[2] var)
        => (float[N, 2] y, float[2] new_mean, float[2] new_var) {
        doubled = Add(x, x)
        normal, new_mean, new_var =
            demo.norm_ <eps = 0.0, momentum = 0.5> (doubled, scale, mean, var)
        y = Relu(normal)
    }""")
)
session = model.session(state={"new_mean": "mean", "new_var": "var"})
for _ in range(2):
    y = session.run({"x": batch, "scale": scale})["y"]
    print("session:", y.tolist(), session.state["mean"])
