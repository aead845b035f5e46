"""A loaded model."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from graphkiln import _core, _guards, _values
from graphkiln._imports import importing
from graphkiln._inputs import conformed
from graphkiln._names import check_known, in_order, quoted, several
from graphkiln._recipe import Recipe
from graphkiln.errors import InputError
from graphkiln.rewriting import builtin_names

if TYPE_CHECKING:
    import onnx

    from graphkiln.memory import MemoryPlan
    from graphkiln.session import Session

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


class Model:
    """A model ready to run, from `graphkiln.load`. Any number of threads may run it at once."""

    def __init__(
        self,
        recipe: Recipe,
        device: str = "cpu",
        opened: _core.Device | None = None,
        core: _core.Model | None = None,
    ) -> None:
        self._recipe = recipe
        self._core = core = core or recipe.compile(opened)
        self._device = device
        self._opened = opened
        self._inputs = {name: _spec(*rest) for name, *rest in core.inputs()}
        self._typed = [
            (place, name, spec.dtype, spec.kind == "sequence")
            for place, (name, spec) in enumerate(self._inputs.items())
            if spec.dtype is not None and spec.kind != "map"
        ]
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

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        out: Mapping[str, np.ndarray[Any, Any]] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Runs the model, and returns all its outputs by name, or computes just `outputs`.

        A tensor is a NumPy array, anything with DLPack or the buffer protocol, or Python's numbers
        and lists. An array of another type is converted if that loses nothing. A sequence is a
        list, a map is a dict, and an absent optional is None. The results are the caller's own.
        `out` gives arrays to write outputs to, which are then returned in their places.
        After `timeout` seconds the run stops with a `ResourceError`.
        """
        if timeout is None and _guards.lockstep is None:
            return self._run(feeds, outputs, out)
        with _guards.in_step(self), _guards.time_limit(timeout):
            return self._run(feeds, outputs, out)

    def _run(
        self, feeds: Mapping[str, Any], outputs: Iterable[str] | None, out: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        values = self._ordered(feeds)
        if outputs is None and out is None:
            return dict(zip(self._output_names, self._core.run(values)))  # noqa: B905 (faster)
        names = self._output_names
        wanted = names if outputs is None else several(outputs)
        check_known("output", wanted, self._outputs)
        given = in_order("output", {} if out is None else out, self._outputs)
        arrays = dict(zip(self._outputs, given, strict=True))
        # A model may list an output twice. Its last place counts.
        places = {name: i for i, name in enumerate(names)}
        destinations: list[Any] = [None] * len(names)
        for name, array in arrays.items():
            if array is not None and name not in wanted:
                raise InputError(
                    f"`out` has an array for {quoted(name)}, which `outputs` leaves out"
                )
            if array is not None:
                destinations[places[name]] = _values.destination(quoted(name), array)
        chosen = sorted({places[name] for name in wanted})
        results = self._core.run_for(
            values, None if len(chosen) == len(names) else chosen, destinations
        )
        return {n: results[places[n]] if arrays[n] is None else arrays[n] for n in wanted}

    def session(self, state: Mapping[str, str]) -> "Session":
        """Starts a sequence of runs in which outputs feed inputs, as in {"present": "past"}."""
        with importing:
            from graphkiln.session import Session

        return Session(self, state)

    def memory_plan(self, shapes: Mapping[str, Any] | None = None) -> "MemoryPlan":
        """The buffers and the arena of a run with inputs of these shapes.

        An input with a fixed shape may be left out. Where shapes or branches depend on data, the
        model runs to find them: give arrays then, since a shape stands for zeros.
        """
        from graphkiln import memory

        return memory.plan(self, {} if shapes is None else shapes)

    def trim(self) -> None:
        """Returns to the system the memory kept between runs. Weights and sessions' state stay."""
        self._core.trim()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .kiln file, which `load` reads without optimizing or packing anything.

        It opens in later releases, on other processors and for any device too, only more slowly.
        """
        from graphkiln.export import kiln

        recipe = self._recipe
        has_plan = recipe.optimize and self._opened is None and not recipe.overrides_built_ins
        kiln.save(path, recipe, self._core.graph() if has_plan else None)

    def to_onnx(self, path: str | os.PathLike[str] | None = None) -> "onnx.ModelProto":
        """The simplified graph as standard ONNX, which is also written to `path` if that is given.

        Weights above 2 GB in all then go to `path` + ".data", and the result refers to that file.
        """
        from graphkiln.export import standard

        return standard.export(self._recipe.standard(), self._recipe.description(), path)

    def _ordered(self, feeds: Mapping[str, Any]) -> list[Any]:
        values = in_order("input", feeds, self._inputs)
        for place, name, dtype, is_sequence in self._typed:
            value = values[place]
            if type(value) is not np.ndarray or value.dtype is not dtype:
                values[place] = conformed(name, value, dtype, is_sequence)
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as its simplified graph, which the other process loads in the same way."""
        from graphkiln.loading import load

        recipe = self._recipe
        fallback = "cpu" if any(place.reason for place in self.placement) else None
        disable = [name for name in builtin_names() if name in recipe.disabled]
        reload = functools.partial(load, memory_limit=recipe.memory_limit, disable=disable)
        graph = self.to_onnx().SerializeToString()
        return reload, (graph, self._device, recipe.threads or None, recipe.optimize, fallback)

    def __repr__(self) -> str:
        return f"<graphkiln.Model {list(self._inputs)} -> {list(self._outputs)}>"
