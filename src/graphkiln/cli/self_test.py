"""Two small models that every device should run, and what NumPy and PyTorch make of them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from graphkiln import load


@dataclass(frozen=True)
class Trial:
    nodes: str
    # The first is the model's input; the others are its weights.
    shapes: dict[str, tuple[int, ...]]
    # Written with operators that NumPy arrays and PyTorch tensors share.
    formula: Callable[..., Any]


TRIALS = {
    "a vector addition": Trial("y = Add(x, b)", {"x": (1000,), "b": (1000,)}, lambda x, b: x + b),
    "a small network": Trial(
        "p = MatMul(x, w) s = Add(p, b) h = Relu(s) y = MatMul(h, v)",
        {"x": (8, 32), "w": (32, 64), "b": (64,), "v": (64, 10)},
        lambda x, w, b, v: (x @ w + b).clip(min=0) @ v,
    ),
}


def differences(trial: Trial, device: str) -> dict[str, float]:
    """How far the device's result is from NumPy's, and from PyTorch's if that loads."""
    random = np.random.default_rng(0)
    arrays = {
        n: random.uniform(-1, 1, shape).astype(np.float32) for n, shape in trial.shapes.items()
    }
    expected = {"NumPy": trial.formula(**arrays)}
    with contextlib.suppress(ImportError, OSError):
        import torch

        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        expected["PyTorch"] = trial.formula(**tensors).numpy()

    x = arrays.pop("x")
    signature = f"(float{list(x.shape)} x) => (float{list(expected['NumPy'].shape)} y)"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 18]> trial {signature} {{ {trial.nodes} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    actual = load(model, device=device).run({"x": x})["y"]
    return {peer: float(np.abs(actual - result).max()) for peer, result in expected.items()}
