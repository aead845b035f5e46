"""A compiled model and its signature, which models, sessions and memory plans all call through."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from graphkiln import _core
from graphkiln._base import convert
from graphkiln._base.names import in_order
from graphkiln._engine.inputs import conformed

Shape = tuple[int | str | None, ...]


class ValueSpec(NamedTuple):
    """What an input or output holds.

    A free dimension is its name in the model, or None if it has none. `shape` is None if even the
    rank is free. For a sequence or map, `dtype` and `shape` describe its tensors. An optional input
    may be left out.
    """

    dtype: np.dtype[Any] | None
    shape: Shape | None
    kind: Literal["tensor", "sequence", "map"] = "tensor"
    optional: bool = False


def value_spec(code: int, item: int, shape: Shape | None, optional: bool) -> ValueSpec:
    kind: Literal["tensor", "sequence", "map"] = "tensor"
    if code >= convert.SEQUENCE:
        kind, code = "sequence" if code == convert.SEQUENCE else "map", item
    dtype = convert.numpy_type(code) if 0 < code < convert.SEQUENCE else None
    return ValueSpec(dtype, shape, kind, optional)


class Executable:
    def __init__(self, core: _core.Model) -> None:
        self.core = core
        self.inputs = {name: value_spec(*rest) for name, *rest in core.inputs()}
        self._typed = [
            (place, name, spec.dtype, spec.kind == "sequence")
            for place, (name, spec) in enumerate(self.inputs.items())
            if spec.dtype is not None and spec.kind != "map"
        ]
        described = core.outputs()
        self.outputs = {name: value_spec(*rest) for name, *rest in described}
        self.output_names = [name for name, *_ in described]  # A name may be listed twice.

    def ordered(self, feeds: Mapping[str, Any]) -> list[Any]:
        """The feeds in the order and the types that the core takes."""
        values = in_order("input", feeds, self.inputs)
        for place, name, dtype, is_sequence in self._typed:
            value = values[place]
            if value is not None and (type(value) is not np.ndarray or value.dtype is not dtype):
                values[place] = conformed(name, value, dtype, is_sequence)
        return values
