"""A model's inputs from the command line: read from files, and generated where none is given."""

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln import ValueSpec
from graphkiln._base.names import check_known
from graphkiln.cli import arrays
from graphkiln.cli.arrays import Array
from graphkiln.cli.terminal import note
from graphkiln.errors import InputError

Specs = Mapping[str, ValueSpec]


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
        (("--dim",), _dimension, "NAME=N", "the size of a symbolic dimension (default: 1)"),
        (("--shape",), _shape, "INPUT=AxBxC", "the whole shape of a generated input"),
    ):
        group.add_argument(
            *flags, type=parse, metavar=metavar, help=summary, action="append", default=[]
        )
    group.add_argument("--seed", type=_count, default=0, help="of generated inputs (default: 0)")


def gather(specs: Specs, arguments: argparse.Namespace) -> dict[str, Any]:
    """A value for every input that needs one. Says on stderr which were generated."""
    given = [pair for word in arguments.input for pair in _arrays(word)]
    return _completed(specs, _assigned(specs, given), arguments)


def samples(specs: Specs, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Like `gather`, for several runs.

    An input that is given again starts the next sample. Arrays with one more axis than their inputs
    hold a sample at each index of the first.
    """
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
    return [_completed(specs, feeds, arguments) for feeds in sets]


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


def _completed(
    specs: Specs, feeds: dict[str, Any], arguments: argparse.Namespace
) -> dict[str, Any]:
    shapes = dict(arguments.shape)
    check_known("input", shapes, specs)
    known_shapes = shapes | {name: array.shape for name, array in feeds.items()}
    sizes = _symbol_sizes(specs, known_shapes, dict(arguments.dim))
    random = np.random.default_rng(arguments.seed)
    for name, spec in specs.items():
        if name in feeds or (spec.optional and name not in shapes):
            continue
        if spec.dtype is None or spec.kind == "map":
            raise InputError(f'input "{name}" is not a tensor of known type: cannot generate it')
        if name not in shapes:
            if spec.shape is None:
                raise InputError(f'input "{name}" declares no shape: give it --shape or --input')
            shapes[name] = tuple(d if isinstance(d, int) else sizes.get(d, 1) for d in spec.shape)
        try:
            array = _generate(random, spec.dtype, shapes[name])
        except (ValueError, MemoryError) as error:
            raise InputError(f'input "{name}" is too large at {shapes[name]}') from error
        feeds[name] = [array] if spec.kind == "sequence" else array
        note(f'Generated input "{name}": {spec.dtype} {array.shape}, seed {arguments.seed}')
    return feeds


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


def _symbol_sizes(
    specs: Specs, shapes: Mapping[str, tuple[int, ...]], chosen: Mapping[str, int]
) -> dict[str | None, int]:
    symbols = {d: None for spec in specs.values() for d in spec.shape or () if isinstance(d, str)}
    check_known("symbolic dimension", chosen, symbols)
    sizes: dict[str | None, int] = {}
    for name, shape in shapes.items():
        pairs = zip(specs[name].shape or (), shape, strict=False)
        sizes.update((symbol, size) for symbol, size in pairs if isinstance(symbol, str))
    sizes.update(chosen.items())
    return sizes


def _generate(random: np.random.Generator, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    if dtype.kind in "OUST":
        return np.array(random.choice(["clay", "fire", "glaze", "kiln"], shape), object)
    if dtype.kind == "b" or "int" in dtype.name:
        # Integers are mostly indices or masks, for which only 0 and 1 are always valid. Starting
        # with 1 keeps a mask from hiding everything, and a lone count or divisor from being zero.
        bits = random.integers(0, 2, shape)
        bits.flat[:1] = 1
        return bits.astype(dtype)
    return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype)
