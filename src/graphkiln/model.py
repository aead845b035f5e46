"""A loaded model."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from graphkiln import _core, _values
from graphkiln._recipe import Recipe
from graphkiln.errors import InputError

if TYPE_CHECKING:
    import onnx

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


class Placement(NamedTuple):
    """Where a node runs, and why if that is not the device that was asked for."""

    node: str
    device: str
    reason: str = ""


def _spec(code: int, item: int, shape: Shape | None, optional: bool) -> ValueSpec:
    kind: Literal["tensor", "sequence", "map"] = "tensor"
    if code >= _values.SEQUENCE:
        kind, code = "sequence" if code == _values.SEQUENCE else "map", item
    dtype = _values.numpy_type(code) if 0 < code < _values.SEQUENCE else None
    return ValueSpec(dtype, shape, kind, optional)


def _unknown(role: str, name: object, known: Iterable[str]) -> InputError:
    listed = ", ".join(map(_quoted, known)) or "none"
    return InputError(f"the model has no {role} {_quoted(name)}; its {role}s are {listed}")


def _quoted(name: object) -> str:
    return '"' + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name)) + '"'


class Model:
    """A model ready to run, from `graphkiln.load`. Any number of threads may run it at once."""

    def __init__(
        self, core: _core.Model, device: str, opened: _core.Device | None, recipe: Recipe
    ) -> None:
        self._recipe = recipe
        self._core = core
        self._device = device
        self._opened = opened
        self._inputs = {name: _spec(*rest) for name, *rest in core.inputs()}
        described = core.outputs()
        self._outputs = {name: _spec(*rest) for name, *rest in described}
        self._output_names = [name for name, *_ in described]

    @property
    def inputs(self) -> dict[str, ValueSpec]:
        """The inputs by name, in the graph's order."""
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, ValueSpec]:
        """The outputs by name, in the graph's order."""
        return dict(self._outputs)

    @property
    def placement(self) -> list[Placement]:
        """Where each node of the optimized graph runs. Empty for a model loaded on "cpu"."""
        nodes = self._opened.placements() if self._opened else []
        return [Placement(node, "cpu" if why else self._device, why) for node, why in nodes]

    def run(self, feeds: Mapping[str, Any], outputs: Iterable[str] | None = None) -> dict[str, Any]:
        """Runs the model, and returns all its outputs by name, or those named in `outputs`.

        A tensor is a NumPy array, or anything with DLPack or the buffer protocol. A sequence is a
        list, a map is a dict, and an absent optional is None. The results are the caller's own.
        """
        if outputs is not None:
            outputs = [outputs] if isinstance(outputs, str) else list(outputs)
            for name in outputs:
                if name not in self._outputs:
                    raise _unknown("output", name, self._outputs)
        values = self._core.run(self._ordered(feeds))
        results = dict(zip(self._output_names, values, strict=True))
        return results if outputs is None else {name: results[name] for name in outputs}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .kiln file, which `load` maps without optimizing or packing anything.

        It opens in later releases, on other processors and for any device too, only more slowly.
        """
        from graphkiln.export import kiln

        is_tuned = self._recipe.optimize and self._opened is None
        kiln.save(path, self._recipe, self._core.graph() if is_tuned else None)

    def to_onnx(self, path: str | os.PathLike[str] | None = None) -> "onnx.ModelProto":
        """The simplified graph as standard ONNX, which is also written to `path` if that is given.

        Weights above 2 GB in all then go to `path` + ".data", and the result refers to that file.
        """
        from graphkiln.export import standard

        return standard.export(self._recipe.simplified(), self._recipe.description(), path)

    def _ordered(self, feeds: Mapping[str, Any]) -> list[Any]:
        if not isinstance(feeds, dict) and not isinstance(feeds, Mapping):
            raise InputError(f"inputs must be a dict by name, not {type(feeds).__name__}")
        for name in feeds:
            if name not in self._inputs:
                raise _unknown("input", name, self._inputs)
        return [feeds.get(name) for name in self._inputs]

    def __repr__(self) -> str:
        return f"<graphkiln.Model {list(self._inputs)} -> {list(self._outputs)}>"
