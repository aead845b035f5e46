"""A loaded model."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphkiln import _core
from graphkiln._base import convert
from graphkiln._base.files import replacing
from graphkiln._base.imports import importing
from graphkiln._base.names import check_known, in_order, quoted, several
from graphkiln._engine import guards
from graphkiln._engine.compiler import Compiler
from graphkiln._engine.executable import Executable, ValueSpec
from graphkiln.errors import InputError

if TYPE_CHECKING:
    import onnx

    from graphkiln.memory import MemoryPlan
    from graphkiln.session import Session


class Placement(NamedTuple):
    """Where a node runs, and why if that is not the device that was asked for."""

    node: str
    device: str
    reason: str = ""


class Model:
    """A model ready to run, from `graphkiln.load`. Any number of threads may run it at once."""

    def __init__(
        self,
        compiler: Compiler,
        device: str = "cpu",
        opened: _core.Device | None = None,
        core: _core.Model | None = None,
    ) -> None:
        self._compiler = compiler
        self._core = core or compiler.compile(opened)
        self._executable = Executable(self._core)
        self._device = device
        self._opened = opened

    @property
    def inputs(self) -> dict[str, ValueSpec]:
        """The inputs by name, in the graph's order."""
        return dict(self._executable.inputs)

    @property
    def outputs(self) -> dict[str, ValueSpec]:
        """The outputs by name, in the graph's order."""
        return dict(self._executable.outputs)

    @property
    def placement(self) -> list[Placement]:
        """Where each node of the optimized graph runs. Empty for a model loaded on "cpu"."""
        nodes = self._opened.placements() if self._opened else []
        return [Placement(node, "cpu" if why else self._device, why) for node, why in nodes]

    @property
    def precision(self) -> str | None:
        """As given to `load`, or else as the .kiln file has it. None is as the model asks."""
        return self._compiler.options.precision

    @property
    def layer_precisions(self) -> dict[str, str]:
        """The nodes that `graphkiln.precision.limit_error` has kept wider than `precision`."""
        return dict(self._compiler.options.layer_precisions)

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        out: Mapping[str, np.ndarray[Any, Any]] | None = None,
        timeout: float | None = None,
        *,
        on_device: bool = False,
    ) -> dict[str, Any]:
        """Runs the model, and returns all its outputs by name, or computes just `outputs`.

        A tensor is a NumPy array, anything with DLPack or the buffer protocol, or Python's numbers
        and lists. An array of another type is converted if that loses nothing. A sequence is a
        list, a map is a dict, and an absent optional is None. The results are the caller's own.
        `out` gives arrays to write outputs to, which are then returned in their places.
        After `timeout` seconds the run stops with a `ResourceError`.

        A model on a device takes DLPack tensors that are there already. With `on_device` it leaves
        its results there too, as objects for `torch.from_dlpack` and the like.
        """
        if on_device:
            self._expect_device()
            if out:
                raise InputError("`out` takes arrays on the host, so it rules out `on_device`")
        if timeout is None and guards.lockstep is None:
            return self._run(feeds, outputs, out, on_device)
        with guards.in_step(self._executable), guards.time_limit(timeout):
            return self._run(feeds, outputs, out, on_device)

    def _expect_device(self) -> None:
        if self._opened is None:
            raise InputError('`on_device` needs a model that is loaded on a device, not on "cpu"')

    def _run(
        self,
        feeds: Mapping[str, Any],
        outputs: Iterable[str] | None,
        out: Mapping[str, Any] | None,
        on_device: bool = False,
    ) -> dict[str, Any]:
        executable = self._executable
        values, names = executable.ordered(feeds), executable.output_names
        if outputs is None and out is None and not on_device:
            return dict(zip(names, self._core.run(values)))  # noqa: B905 (faster)
        wanted = names if outputs is None else several(outputs)
        check_known("output", wanted, executable.outputs)
        given = in_order("output", {} if out is None else out, executable.outputs)
        arrays = dict(zip(executable.outputs, given, strict=True))
        # A model may list an output twice. Its last place counts.
        places = {name: i for i, name in enumerate(names)}
        destinations: list[Any] = [None] * len(names)
        for name, array in arrays.items():
            if array is not None and name not in wanted:
                raise InputError(
                    f"`out` has an array for {quoted(name)}, which `outputs` leaves out"
                )
            if array is not None:
                destinations[places[name]] = convert.destination(quoted(name), array)
        chosen = sorted({places[name] for name in wanted})
        results = self._core.run_for(
            values,
            None if len(chosen) == len(names) else chosen,
            destinations,
            chosen if on_device else [],
        )
        return {n: results[places[n]] if arrays[n] is None else arrays[n] for n in wanted}

    def session(
        self, state: Mapping[str, str] | None = None, *, on_device: bool = False
    ) -> "Session":
        """Starts a sequence of runs in which outputs feed inputs, as in {"present": "past"}.

        By default each output named like "present.0.key" feeds the input of the same name with
        "past" or "past_key_values". `on_device` is as for `run`.
        """
        if on_device:
            self._expect_device()
        with importing:
            from graphkiln.session import Session

        return Session(self._executable, state, on_device=on_device)

    def memory_plan(self, shapes: Mapping[str, Any] | None = None) -> "MemoryPlan":
        """The buffers and the arena of a run with inputs of these shapes.

        An input with a fixed shape may be left out. Where shapes or branches depend on data, the
        model runs to find them: give arrays then, since a shape stands for zeros.
        """
        with importing:
            from graphkiln import memory

        return memory.plan(self._executable, {} if shapes is None else shapes)

    def trim(self) -> None:
        """Returns to the system the memory kept between runs. Weights and sessions' state stay."""
        self._core.trim()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .kiln file, which `load` reads without optimizing or packing anything.

        It opens in later releases, on other processors and for any device too, only more slowly.
        """
        with importing:
            from graphkiln.export import kiln

        options = self._compiler.options
        has_plan = options.optimize and self._opened is None and not options.overrides_built_ins
        with replacing(path) as file:
            kiln.write(file, self._compiler, self._core.graph() if has_plan else None)

    def to_onnx(self, path: str | os.PathLike[str] | None = None) -> "onnx.ModelProto":
        """The simplified graph as standard ONNX, which is also written to `path` if that is given.

        Weights above 2 GB in all then go to `path` + ".data", and the result refers to that file.
        """
        with importing:
            from graphkiln.export import standard

        return standard.export(self._compiler.standard(), self._compiler.description(), path)

    def __repr__(self) -> str:
        precision = f", {self.precision}" if self.precision else ""
        return f"<graphkiln.Model {list(self.inputs)} -> {list(self.outputs)}{precision}>"
