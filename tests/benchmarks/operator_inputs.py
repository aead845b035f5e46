"""What the cases of the operator sweep are written with."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import numpy_helper


class Random(NamedTuple):
    """An input drawn evenly from [low, high). A constant one is part of the model."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: float = -1
    high: float = 1
    constant: bool = False


class Fed(NamedTuple):
    """An input that is fed as it is: an array, a list of arrays, or a dictionary of floats."""

    value: Any


class Case(NamedTuple):
    """Other inputs than `Random` and `Fed` are constants.

    `compared` is False where results are random, or differ as docs/operators.md says.
    """

    operator: str
    note: str
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]
    outputs: int
    opset: int
    compared: bool


def case(
    operators: str,
    *inputs: Any,
    note: str = "",
    outputs: int = 1,
    opset: int = 23,
    compared: bool = True,
    attributes: dict[str, Any] | None = None,
    **more: Any,
) -> Iterator[Case]:
    """One case for each name. A domain ahead of the first name holds for all.

    Further keywords are attributes, as are `attributes`, whose names may be those of parameters.
    """
    attributes = (attributes or {}) | more
    domain, dot, names = operators.rpartition(".")
    for name in names.split():
        yield Case(domain + dot + name, note, inputs, attributes, outputs, opset, compared)


def real(*shape: int, dtype: str = "float32") -> Random:
    return Random(shape, dtype)


def whole(*shape: int, dtype: str = "int64", low: int = 0, high: int = 100) -> Random:
    return Random(shape, dtype, low, high)


def weight(*shape: int) -> Random:
    return Random(shape, low=-0.1, high=0.1, constant=True)


def scales(*shape: int) -> Random:
    return Random(shape, low=0.01, high=0.02, constant=True)


def codes(*shape: int, dtype: str = "int8") -> Random:
    """Quantized weights, small enough that ONNX Runtime's sums of pairs do not saturate."""
    return Random(shape, dtype, 0, 64, constant=True)


def floats(*values: float) -> np.ndarray:
    return np.array(values, np.float32)


def noise(*shape: int, size: float = 1) -> np.ndarray:
    return np.random.default_rng(shape).uniform(-size, size, shape).astype(np.float32)


def numbers(count: int, size: float = 1) -> list[float]:
    return noise(count, size=size).tolist()


def texts(pattern: str) -> Fed:
    return Fed(np.array([pattern.format(i * 37 % 1000) for i in range(4096)], object))


def forest(leaves: str) -> dict[str, Any]:
    """100 full trees with 64 leaves. `leaves` is "class" or "target"."""
    trees, nodes = np.divmod(np.arange(100 * 127), 127)
    inner = nodes < 63
    return {
        "nodes_treeids": trees,
        "nodes_nodeids": nodes,
        "nodes_featureids": (trees + 7 * nodes) % 32,
        "nodes_values": numbers(len(nodes), 0.5),
        "nodes_modes": ["BRANCH_LEQ" if branches else "LEAF" for branches in inner],
        "nodes_truenodeids": (2 * nodes + 1) * inner,
        "nodes_falsenodeids": (2 * nodes + 2) * inner,
        f"{leaves}_treeids": trees[~inner],
        f"{leaves}_nodeids": nodes[~inner],
        f"{leaves}_ids": trees[~inner] % 3,
        f"{leaves}_weights": numbers(6400),
    }


def ensemble() -> dict[str, Any]:
    """Such trees, as TreeEnsemble has them."""
    trees, nodes = np.divmod(np.arange(100 * 63), 63)
    last = nodes >= 31
    left = np.where(last, 64 * trees - 63, 63 * trees) + 2 * nodes + 1
    return {
        "tree_roots": range(0, 6300, 63),
        "nodes_featureids": (trees + 7 * nodes) % 32,
        "nodes_splits": numpy_helper.from_array(noise(6300, size=0.5)),
        "nodes_modes": numpy_helper.from_array(np.zeros(6300, np.uint8)),
        "nodes_truenodeids": left,
        "nodes_falsenodeids": left + 1,
        "nodes_trueleafs": last.astype(int),
        "nodes_falseleafs": last.astype(int),
        "leaf_targetids": [0] * 6400,
        "leaf_weights": numpy_helper.from_array(noise(6400)),
    }


def machine(kernel: str, rows: int) -> dict[str, Any]:
    """An SVM with 300 support vectors, and so many rows of coefficients."""
    return {
        "kernel_type": kernel,
        "kernel_params": [1 / 32, 1.0, 3.0],
        "support_vectors": numbers(300 * 32),
        "coefficients": numbers(300 * rows),
        "note": kernel,
    }
