"""Operators and kernels of your own, in Python or C++. docs/extending.md is the guide."""

from graphkiln.custom.native import cmake_dir, load_library
from graphkiln.custom.operators import Operator, define
from graphkiln.custom.schema import SchemaError
from graphkiln.custom.specs import Layout, Spec, same

__all__ = [
    "Layout",
    "Operator",
    "SchemaError",
    "Spec",
    "cmake_dir",
    "define",
    "load_library",
    "same",
]
