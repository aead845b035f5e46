"""Where a run keeps its values: the plan that `Model.memory_plan` returns."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from graphkiln._base.names import in_order, quoted
from graphkiln._engine.executable import Executable, ValueSpec
from graphkiln.errors import InputError, ResourceError


class Buffer(NamedTuple):
    """Memory that is live from step `first` to step `last` of its stage, both included.

    `value` is empty for a kernel's workspace or temporary. `node` and `kernel` write it first. A
    "result" outlives its stage, so it is allocated apart and has no offset. `in_place_of` is the
    position of the buffer whose memory it takes over.
    """

    value: str
    node: str
    kernel: str
    place: Literal["arena", "device", "result"]
    bytes: int
    offset: int
    first: int
    last: int
    in_place_of: int | None


class Stage(NamedTuple):
    """Steps that are planned together. A stage ends where a shape depends on data.

    The body of an If, Loop or Scan has its own stages, one `depth` further in.
    """

    buffers: list[Buffer]
    steps: int
    depth: int
    arena: int
    lower_bound: int
    unpadded_lower_bound: int
    device_arena: int


class MemoryPlan(NamedTuple):
    """A run's stages, and its totals in bytes."""

    stages: list[Stage]

    @property
    def buffers(self) -> list[Buffer]:
        """The buffers of all stages."""
        return [buffer for stage in self.stages for buffer in stage.buffers]

    @property
    def arena(self) -> int:
        """The working memory of a run, without its inputs, results and weights."""
        return self._total("arena")

    @property
    def lower_bound(self) -> int:
        """The most bytes live at once, with each buffer padded to its alignment."""
        return self._total("lower_bound")

    @property
    def unpadded_lower_bound(self) -> int:
        """The most bytes live at once."""
        return self._total("unpadded_lower_bound")

    def _total(self, figure: str) -> int:
        """Stages of one depth take turns in an arena, and each depth has its own."""
        largest: dict[int, int] = {}
        for stage in self.stages:
            largest[stage.depth] = max(largest.get(stage.depth, 0), getattr(stage, figure))
        return sum(largest.values())


def plan(executable: Executable, shapes: Mapping[str, Any]) -> MemoryPlan:
    inputs = executable.inputs
    given = in_order("input", shapes, inputs)
    values = [_value(*entry, shape) for entry, shape in zip(inputs.items(), given, strict=True)]
    stages = executable.core.memory_plan(values)
    return MemoryPlan([Stage([Buffer(*b) for b in buffers], *rest) for buffers, *rest in stages])


def _value(name: str, spec: ValueSpec, given: Any) -> Any:
    if given is None and not spec.optional:
        if spec.shape is None or not all(isinstance(size, int) for size in spec.shape):
            raise InputError(f"input {quoted(name)} has no fixed shape; give it one")
        given = spec.shape
    if spec.kind != "tensor" or not isinstance(given, tuple | list):
        return given
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in given):
        raise InputError(f"input {quoted(name)}: {given!r} is not a shape")
    if spec.dtype is None:
        raise InputError(f"input {quoted(name)} has no fixed type; give an array")
    try:
        # Pages that nothing touches take no memory.
        return np.full(given, "", object) if spec.dtype.kind == "O" else np.zeros(given, spec.dtype)
    except (MemoryError, ValueError):
        raise ResourceError(f"input {quoted(name)} of shape {tuple(given)} is too large") from None
