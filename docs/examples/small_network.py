"""Builds a small classifier with onnx's helpers and runs it on two batch sizes. No download."""

import numpy as np
import onnx

import graphkiln

random = np.random.default_rng(0)
weights = {
    "w1": random.standard_normal((4, 16), np.float32),
    "b1": random.standard_normal(16, np.float32),
    "w2": random.standard_normal((16, 3), np.float32),
}
network = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["" : 18]>
    classifier (float[batch, 4] features) => (float[batch, 3] probabilities) {
        linear = Gemm(features, w1, b1)
        hidden = Relu(linear)
        logits = MatMul(hidden, w2)
        probabilities = Softmax(logits)
    }
""")
network.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())

model = graphkiln.load(network)
print("takes", model.inputs["features"].shape, "gives", model.outputs["probabilities"].shape)

for batch in (1, 5):
    features = random.standard_normal((batch, 4), np.float32)
    probabilities = model.run({"features": features})["probabilities"]

    scores = np.exp(np.maximum(features @ weights["w1"] + weights["b1"], 0) @ weights["w2"])
    np.testing.assert_allclose(probabilities, scores / scores.sum(1, keepdims=True), atol=1e-5)
    print(f"batch of {batch}: classes {probabilities.argmax(1)}, as NumPy computes them")
