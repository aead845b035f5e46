"""A model's inputs from the command line: read from files, and generated where none is given."""

import argparse
import contextlib
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from graphkiln import Model, ValueSpec
from graphkiln._base.names import check_known, quoted
from graphkiln._engine import guards
from graphkiln.cli import arrays
from graphkiln.cli.arrays import Array
from graphkiln.cli.generated import Generator
from graphkiln.cli.terminal import note
from graphkiln.errors import Error, InputError
from graphkiln.reports.folding import folded

Specs = Mapping[str, ValueSpec]
Feeds = dict[str, Any]
Result = TypeVar("Result")

_SEARCH_SECONDS = 10


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f'"{text}" is not a whole number')
    return int(text)


def _named(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f'"{text}" is not of the form NAME=VALUE')
    return name, value


def _dimension(text: str) -> tuple[str, int]:
    name, size = _named(text)
    return name, _count(size)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, sizes = _named(text)
    return name, tuple(map(_count, sizes.replace("x", " ").replace(",", " ").split()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inputs", "Inputs that no file supplies are generated.")
    for flags, parse, metavar, summary in (
        (("-i", "--input"), str, "[NAME=]FILE", "an .npy, .npz or ONNX .pb file"),
        (("--dim",), _dimension, "NAME=N", "the size of a named dimension (default: a guess)"),
        (("--shape",), _shape, "INPUT=AxBxC", "the whole shape of a generated input"),
    ):
        group.add_argument(
            *flags, type=parse, metavar=metavar, help=summary, action="append", default=[]
        )
    group.add_argument("--seed", type=_count, default=0, help="of generated inputs (default: 0)")


def gather(model: Model, arguments: argparse.Namespace) -> Feeds:
    """A value for every input that needs one. Says on stderr which were generated."""
    return _completed(model, _given(model.inputs, arguments), arguments)


def gather_and_run(
    specs: Specs, arguments: argparse.Namespace, run: Callable[[Feeds], Result]
) -> tuple[Feeds, Result]:
    """Like `gather`, with the result of the run that showed the sizes to fit."""
    given = _given(specs, arguments)
    return _fitted(given, _generator(specs, given, arguments), run, arguments.seed)


def samples(model: Model, arguments: argparse.Namespace) -> list[Feeds]:
    """Like `gather`, for several runs.

    An input that is given again starts the next sample. Arrays with one more axis than their inputs
    hold a sample at each index of the first.
    """
    specs = model.inputs
    sets: list[dict[str, Array]] = []
    for run in _runs(specs, arguments.input):
        feeds = _assigned(specs, run)
        stacked = {name: array for name, array in feeds.items() if _is_stack(array, specs[name])}
        counts = {len(array) for array in stacked.values()}
        if len(counts) > 1 or 0 in counts:
            held = ", ".join(f'"{name}" has {len(array)}' for name, array in stacked.items())
            raise InputError(
                f"the inputs need the same number of samples, and one at least: {held}"
            )
        for index in range(max(counts, default=1)):
            sets.append(feeds | {name: array[index, ...] for name, array in stacked.items()})
    return [_completed(model, feeds, arguments) for feeds in sets]


def _is_stack(array: Array, spec: ValueSpec) -> bool:
    return spec.kind == "tensor" and spec.shape is not None and array.ndim == len(spec.shape) + 1


def _runs(specs: Specs, words: Iterable[str]) -> list[list[tuple[str, Array]]]:
    runs: list[list[tuple[str, Array]]] = [[]]
    for word in words:
        given, names = _arrays(word), [name for name, _ in runs[-1]]
        if len(names) >= len(specs) or any(name and name in names for name, _ in given):
            runs.append([])
        runs[-1] += given
    return runs


def _given(specs: Specs, arguments: argparse.Namespace) -> Feeds:
    return _assigned(specs, [pair for word in arguments.input for pair in _arrays(word)])


def _generator(specs: Specs, given: Feeds, arguments: argparse.Namespace) -> Generator:
    return Generator(specs, given, dict(arguments.shape), dict(arguments.dim), arguments.seed)


def _completed(model: Model, given: Feeds, arguments: argparse.Namespace) -> Feeds:
    generator = _generator(model.inputs, given, arguments)
    run: Callable[[Feeds], object] = model.run if generator.has_guessed else len
    return _fitted(given, generator, run, arguments.seed)[0]


def _fitted(
    given: Feeds, generator: Generator, run: Callable[[Feeds], Result], seed: int
) -> tuple[Feeds, Result]:
    """Tries other sizes for a while if the model refuses the first guesses."""
    made = generator.inputs()
    try:
        result = run(given | made)
    except InputError as error:
        deadline = time.monotonic() + _SEARCH_SECONDS
        for guesses in generator.other_guesses():
            if (seconds := deadline - time.monotonic()) <= 0:
                break
            other = generator.inputs(guesses)
            with contextlib.suppress(Error):
                with guards.time_limit(seconds):
                    result = run(given | other)
                _note(other, seed)
                note(f"Those are the first sizes that ran. To choose others: {generator.advice()}")
                return given | other, result
        _note(made, seed)
        if not generator.has_guessed:
            raise
        advice = f"No guess at the free sizes ran. Give inputs with -i, or: {generator.advice()}"
        raise InputError(f"{error}\n{advice}") from None
    _note(made, seed)
    return given | made, result


def _note(made: Feeds, seed: int) -> None:
    def kind(name: str) -> str:
        array = made[name][0] if isinstance(made[name], list) else made[name]
        return f"{array.dtype} {array.shape}"

    for pattern, names in folded(made, str, kind):
        subject = f"input{'s' * (len(names) > 1)} {quoted(pattern)}"
        note(f"Generated {subject}: {kind(names[0])}, seed {seed}")


def _arrays(word: str) -> list[tuple[str, Array]]:
    """Arrays go by the name before "=", or their own, which may be empty."""
    name, file = word.split("=", 1) if "=" in word and not Path(word).exists() else ("", word)
    content = arrays.read(Path(file))
    if not name:
        return list(content.items())
    if name not in content and len(content) != 1:
        raise InputError(f'"{file}" holds {len(content)} arrays, none called "{name}"')
    return [(name, content.get(name, next(iter(content.values()))))]


def _assigned(specs: Specs, given: list[tuple[str, Array]]) -> dict[str, Array]:
    """Arrays without a name fill the other inputs in order."""
    named = [(name, array) for name, array in given if name]
    unnamed = [array for name, array in given if not name]
    feeds: dict[str, Array] = {}
    for name, array in named:
        if name in feeds:
            raise InputError(f'input "{name}" is given twice')
        feeds[name] = array
    check_known("input", feeds, specs)
    free = [name for name in specs if name not in feeds]
    if len(unnamed) > len(free):
        raise InputError(
            f"{len(feeds) + len(unnamed)} inputs given, but the model has {len(specs)}"
        )
    feeds.update(zip(free, unnamed, strict=False))
    return {name: _restore_type(array, specs[name].dtype) for name, array in feeds.items()}


def _restore_type(array: Array, dtype: np.dtype[Any] | None) -> Array:
    """NumPy's files store bfloat16 and its kin as raw bytes."""
    is_raw = array.dtype.type is np.void and not array.dtype.names
    if is_raw and dtype is not None and dtype.kind == "V" and dtype.itemsize == array.itemsize:
        return array.view(dtype)
    return array
