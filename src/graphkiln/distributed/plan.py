"""What every rank must know about a divided model, besides its own graph."""

from typing import Any, Literal, NamedTuple, TypeAlias

from graphkiln._core import Graph, Value
from graphkiln._engine.executable import ValueSpec, value_spec
from graphkiln.distributed import checksums

Strategy: TypeAlias = Literal["tensor", "pipeline"]


class Cut(NamedTuple):
    """Rank r holds `bounds[r]` to `bounds[r + 1]` of an axis, and its graph calls that `name`."""

    name: str
    axis: int
    bounds: tuple[int, ...]


class Port(NamedTuple):
    """An input or output of the whole model. Types are numbered as in ONNX."""

    type: int
    item: int
    shape: tuple[int | str | None, ...] | None
    optional: bool

    @property
    def spec(self) -> ValueSpec:
        return value_spec(*self)


class Plan(NamedTuple):
    strategy: Strategy
    ranks: int
    checksum: str  # of the whole model
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    cut_inputs: dict[str, Cut]
    cut_outputs: dict[str, Cut]
    shares: tuple[str, ...] = ()  # in a shard set, the name of the graph in each rank's file
    files: tuple[dict[str, str], ...] = ()  # and the checksums of each rank's files, by name


def _output_port(value: Value, row: tuple[Any, ...]) -> Port:
    """What was inferred outranks what the model declares."""
    _, code, item, _, optional, shape, _ = row
    if value.shape is not None and value.dtype is not None:
        labels = shape if shape and len(shape) == len(value.shape) else [None] * len(value.shape)
        shape = [a if isinstance(a, int) else b for a, b in zip(value.shape, labels, strict=True)]
    return Port(value.codes[0] or code, item, None if shape is None else tuple(shape), optional)


def ports(graph: Graph) -> tuple[str, dict[str, Port], dict[str, Port]]:
    """The whole model's checksum, inputs and outputs."""
    inputs, outputs, _ = graph.signature()
    takes = {
        name: Port(
            code, item, None if shape is None else tuple(shape), optional or given is not None
        )
        for name, code, item, _, optional, shape, given in inputs
    }
    gives = {row[0]: _output_port(x, row) for x, row in zip(graph.outputs, outputs, strict=True)}
    return checksums.of_graph(graph), takes, gives
