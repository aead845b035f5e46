"""Runs that carry state from one to the next."""

import contextlib
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from graphkiln import _core
from graphkiln._base.names import check_known, quoted
from graphkiln._engine import guards
from graphkiln._engine.executable import Executable, ValueSpec
from graphkiln.errors import InputError, UnsupportedError

# Cross-attention's keys and values, in Optimum's names and in those of onnxruntime-genai.
_CROSS = re.compile(r"^past.*(\.encoder\.|_cross_)")


def _by_stem(names: Iterable[str], role: str) -> dict[str, str]:
    word = re.compile(rf"(?<![a-z]){role}(_key_values)?(?![a-z])")
    return {word.sub("*", name, 1): name for name in names if word.search(name)}


def usual_pairs(inputs: Iterable[str], outputs: Iterable[str]) -> dict[str, str]:
    pasts, presents = _by_stem(inputs, "past"), _by_stem(outputs, "present")
    if pairs := {name: pasts[stem] for stem, name in presents.items() if stem in pasts}:
        return pairs
    raise InputError(
        'the model has no output and input named like "present.0.key" and "past_key_values.0.key": '
        'say which feeds which, as in session({"output": "input"}), or export it with its cache'
    )


def _holds(spec: ValueSpec) -> str:
    return str(spec.dtype) if spec.kind == "tensor" else f"{spec.kind} of {spec.dtype}"


class Session:
    """A model and the state of one sequence of runs, from `Model.session`."""

    def __init__(
        self,
        executable: Executable,
        state: Mapping[str, str] | None,
        is_usual: bool = False,
        on_device: bool = False,
    ) -> None:
        """`is_usual` says that `state` stems from `usual_pairs`."""
        self._inputs, outputs = executable.inputs, executable.outputs
        # Inputs that keep their first value, and the output that gives it, if there is one.
        self._cross: dict[str, str | None] = {}
        if state is None:
            state, is_usual = usual_pairs(self._inputs, outputs), True
        self._is_usual = is_usual
        if is_usual:
            sources = {name: output for output, name in state.items()}
            self._cross = {
                name: sources.pop(name, None) for name in filter(_CROSS.match, self._inputs)
            }
            state = {output: name for name, output in sources.items()}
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
        if on_device and self._cross:
            raise UnsupportedError("`on_device` does not work with cross-attention's state")
        resident = [i for _, i in self._results] if on_device else []
        self._core = _core.Session(executable.core, pairs, resident)
        self._shapes = dict(zip(self._held, self._core.initial_shapes(), strict=True))
        self._executable = executable
        self._cross_values: dict[str, Any] = {}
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
        cross = self._with_cross(values) if self._cross else {}
        given = self._core.run(values)
        results = {name: given[i] for name, i in self._results}
        if self._held or cross:
            self._steps += 1
        for name, output in self._cross.items():
            # After its first step, a merged decoder gives empty stand-ins.
            if output is not None and (value := results.pop(output)).size:
                cross[name] = value
        self._cross_values = cross
        return results

    def _with_cross(self, values: list[Any]) -> dict[str, Any]:
        """Fills in cross-attention's inputs, and returns them."""
        fed = dict(zip(self._inputs, values, strict=True))
        cross = dict(self._cross_values)
        for position, (name, value) in enumerate(fed.items()):
            if name not in self._cross:
                continue
            if value is not None:
                cross[name] = np.array(value)
            elif name not in cross and self._cross[name] is not None:
                cross[name] = self._initial(name, fed)
            values[position] = cross.get(name)
        return cross

    @property
    def state(self) -> dict[str, Any]:
        """A copy of the state, by the names of its inputs. Empty before the first run."""
        values = self._core.state()
        cross = {name: value.copy() for name, value in self._cross_values.items()}
        return {name: values[i] for name, i in self._held.items() if self._steps} | cross

    @property
    def length(self) -> int:
        """How many positions the caches have seen. Zero if no state is a cache."""
        return self._core.length()

    def truncate(self, length: int) -> None:
        """Cuts the caches back to their first `length` positions, without copying them.

        It is an `InputError`, and changes nothing, if some state cannot be cut: a recurrent or
        convolution state, or a window that has dropped positions.
        """
        self._expect_in_step()
        try:
            self._core.truncate(operator.index(length))
        except TypeError:
            raise InputError(
                f"length must be an integer from 0 to {self.length}, not {length!r}"
            ) from None

    def reset(self) -> None:
        """Drops the state, so that the next run starts a new sequence."""
        self._steps, self._is_ahead = 0, False
        self._cross_values = {}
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
        sizes = self._initial_sizes(name, feeds)
        if spec.shape is None or spec.dtype is None or spec.kind == "map" or -1 in sizes:
            raise InputError(
                f"the first shape of the state {quoted(name)} does not follow from the model or "
                "the other inputs; feed it in the first run"
            )
        return np.full(sizes, "" if spec.dtype.kind == "O" else 0, spec.dtype)

    def _initial_sizes(self, name: str, feeds: Mapping[str, Any]) -> list[int]:
        """With -1 for those that nothing tells."""
        declared = self._inputs[name].shape or ()
        inferred = self._shapes.get(name, ())
        if len(inferred) != len(declared):
            inferred = [-1] * len(declared)
        sizes = []
        for axis, (label, size) in enumerate(zip(declared, inferred, strict=True)):
            if isinstance(label, int):
                size = label
            elif size != 0 and (labelled := self._size(label, feeds)) >= 0:
                size = labelled
            elif size < 0 and ((label or "").startswith("past") or (name in self._cross and axis)):
                size = 0
            sizes.append(size)
        # The first free axis of a model's caches is the batch, whatever they call it.
        first = next((i for i, label in enumerate(declared) if not isinstance(label, int)), None)
        if first is not None and sizes[first] < 0 and (0 in sizes or self._is_usual):
            batches = {x.shape[0] for x in feeds.values() if getattr(x, "ndim", 0) > 1}
            sizes[first] = batches.pop() if len(batches) == 1 else -1
        return sizes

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
