"""Runs that carry state from one to the next."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from graphkiln import _core
from graphkiln._base.names import check_known, quoted
from graphkiln._engine import guards
from graphkiln._engine.executable import Executable, ValueSpec
from graphkiln.errors import InputError, UnsupportedError


def _holds(spec: ValueSpec) -> str:
    return str(spec.dtype) if spec.kind == "tensor" else f"{spec.kind} of {spec.dtype}"


class Session:
    """A model and the state of one sequence of runs, from `Model.session`."""

    def __init__(self, executable: Executable, state: Mapping[str, str]) -> None:
        self._inputs, outputs = executable.inputs, executable.outputs
        if not isinstance(state, Mapping):
            raise InputError(f"state must be a dict of output: input, not {type(state).__name__}")
        check_known("output", state, outputs)
        check_known("input", state.values(), self._inputs)
        positions = {name: i for i, name in enumerate(self._inputs)}
        self._held: dict[str, int] = {}
        for output, name in state.items():
            if name in self._held:
                raise InputError(f"state feeds input {quoted(name)} from two outputs")
            gives, takes = outputs[output], self._inputs[name]
            if (
                gives.dtype is not None
                and takes.dtype is not None
                and _holds(gives) != _holds(takes)
            ):
                raise InputError(
                    f"output {quoted(output)} has type {_holds(gives)}, so it cannot feed input "
                    f"{quoted(name)}, which takes {_holds(takes)}"
                )
            self._held[name] = positions[name]
        names = executable.output_names
        self._results = [(name, i) for i, name in enumerate(names) if name not in state]
        pairs = [(names.index(output), positions[name]) for output, name in state.items()]
        self._core = _core.Session(executable.core, pairs)
        self._executable = executable
        self._steps = 0  # that have changed the state since the last reset
        self._is_ahead = False  # of another rank, on which a step has failed

    def run(self, feeds: Mapping[str, Any], timeout: float | None = None) -> dict[str, Any]:
        """Runs the model, keeps the outputs that are state, and returns the others.

        An input that is state may be fed, which replaces it. Otherwise it starts as zeros, and
        empty along an axis that grows. A run that fails leaves the state as it was, but for
        what a custom operator has written in place. `timeout` is as for `Model.run`.
        """
        if timeout is None and guards.lockstep is None:
            return self._run(feeds)
        with self._shared_step(), guards.in_step(self._executable), guards.time_limit(timeout):
            return self._run(feeds)

    @contextlib.contextmanager
    def _shared_step(self) -> Iterator[None]:
        """Another rank's error can arrive when this one has already advanced its state."""
        steps = self._steps
        try:
            yield
        except Exception:
            self._is_ahead |= self._steps != steps
            raise

    def _expect_in_step(self) -> None:
        if self._is_ahead:
            raise InputError(
                "the session's last run failed after it had changed the state: call reset()"
            )

    def _run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        self._expect_in_step()
        values = self._executable.ordered(feeds)
        if not self._steps:
            fed = dict(zip(self._inputs, values, strict=True))
            for name, position in self._held.items():
                if values[position] is None and not self._inputs[name].optional:
                    values[position] = self._initial(name, fed)
        results = self._core.run(values)
        if self._held:
            self._steps += 1
        return {name: results[i] for name, i in self._results}

    @property
    def state(self) -> dict[str, Any]:
        """A copy of the state, by the names of its inputs. Empty before the first run."""
        values = self._core.state()
        return {name: values[i] for name, i in self._held.items() if self._steps}

    def reset(self) -> None:
        """Drops the state, so that the next run starts a new sequence."""
        self._steps, self._is_ahead = 0, False
        self._core.reset()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a session cannot be pickled or copied: take its model and its `state`, "
            "and feed that to the first run of a new session"
        )

    def _initial(self, name: str, feeds: Mapping[str, Any]) -> Any:
        spec = self._inputs[name]
        if spec.kind == "sequence":
            return []
        growing = self._core.growing_axis(self._held[name])
        sizes = [
            size if isinstance(size, int) else 0 if axis == growing else self._size(size, feeds)
            for axis, size in enumerate(spec.shape or ())
        ]
        if spec.shape is None or spec.dtype is None or spec.kind == "map" or -1 in sizes:
            raise InputError(
                f"the first shape of the state {quoted(name)} does not follow from the model or "
                "the other inputs; feed it in the first run"
            )
        return np.full(sizes, "" if spec.dtype.kind == "O" else 0, spec.dtype)

    def _size(self, label: str | None, feeds: Mapping[str, Any]) -> int:
        """The size of the fed axes that have this label, or -1 unless they give just one."""
        sizes = {
            size
            for name, value in feeds.items()
            for other, size in zip(
                self._inputs[name].shape or (), getattr(value, "shape", ()), strict=False
            )
            if label is not None and other == label
        }
        return sizes.pop() if len(sizes) == 1 else -1
