"""Makes up the inputs that no file supplies, in sizes that the model takes."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from graphkiln import ValueSpec
from graphkiln._base.names import check_known, quoted
from graphkiln.cli.arrays import Array
from graphkiln.errors import InputError

Shape: TypeAlias = tuple[int, ...]
# A free dimension: its name, or its input and axis if it has none.
Axis: TypeAlias = str | tuple[str, int]
Sizes: TypeAlias = Mapping[Axis, int]

_USUAL_SIZES = (1, 16, 64, 224, 512, 1024)
_MOST_TRIED_ELEMENTS = 1 << 24
_SAMPLE_RATE = 16_000
# A decoder's cache, without that of cross-attention.
_PAST = re.compile(r"past(?!.*(\.encoder\.|_cross_))")


def _values(
    random: np.random.Generator, name: str, spec: ValueSpec, shape: Shape, past: int
) -> Array:
    dtype = spec.dtype
    assert dtype is not None
    if dtype.kind in "OUST":
        return np.array(random.choice(["clay", "fire", "glaze", "kiln"], shape), object)
    if name in ("sr", "sample_rate", "sampling_rate") and dtype.itemsize > 1:
        return np.full(shape, _SAMPLE_RATE, dtype)
    if dtype.kind != "b" and "int" not in dtype.name:
        if spec.shape in ((), (1,)):  # Mostly a speed, scale or temperature.
            return np.ones(shape, dtype)
        return np.asarray(random.standard_normal(shape, np.float32)).astype(dtype)
    if name.endswith("attention_mask"):
        return np.ones(shape, dtype)
    if name in ("position_ids", "cache_position") and shape:
        return np.broadcast_to(np.arange(past, past + shape[-1]), shape).astype(dtype, "C")
    if name == "use_cache_branch":
        return np.full(shape, past > 0, dtype)
    # Integers are mostly indices or masks, for which only 0 and 1 are always valid. Starting
    # with 1 keeps a mask from hiding everything, and a lone count or divisor from being zero.
    bits = random.integers(0, 2, shape)
    bits.flat[:1] = 1
    return bits.astype(dtype)


class Generator:
    """The inputs that `given` lacks. A size that nothing settles is a guess."""

    def __init__(
        self,
        specs: Mapping[str, ValueSpec],
        given: Mapping[str, Array],
        shapes: Mapping[str, Shape],
        dims: Mapping[str, int],
        seed: int,
    ) -> None:
        check_known("input", shapes, specs)
        self._symbols = {d: None for s in specs.values() for d in s.shape or () if type(d) is str}
        check_known("symbolic dimension", dims, self._symbols)
        self._specs, self._seed = specs, seed
        self._missing = [
            name
            for name, spec in specs.items()
            if name not in given and (name in shapes or not spec.optional)
        ]
        for name in self._missing:
            if specs[name].dtype is None or specs[name].kind == "map":
                raise InputError(
                    f"input {quoted(name)} is not a tensor of known type: cannot generate it"
                )
            if specs[name].shape is None and name not in shapes:
                raise InputError(
                    f"input {quoted(name)} declares no shape: give it --shape or --input"
                )
        self._shapes = {**shapes, **{name: array.shape for name, array in given.items()}}
        self._settled: dict[Axis, int] = {}
        for name, shape in self._shapes.items():
            pairs = zip(self._axes(name), shape, strict=False)
            self._settled.update((axis, size) for axis, size in pairs if not isinstance(axis, int))
        self._settled.update(dims.items())
        self._caches = self._cache_axes()

    def _axes(self, name: str) -> list[Axis | int]:
        return [(name, i) if d is None else d for i, d in enumerate(self._specs[name].shape or ())]

    def _cache_axes(self) -> list[Axis]:
        """Where a language model's cache grows. Empty for other models."""
        if not all(
            name in self._specs and len(self._axes(name)) == 2
            for name in ("input_ids", "attention_mask")
        ):
            return []
        pasts = (self._axes(name) for name in filter(_PAST.match, self._specs))
        axes = (
            next((axis for axis in axes if isinstance(axis, str) and "past" in axis), axes[-2])
            for axes in pasts
            if len(axes) > 2
        )
        return list(dict.fromkeys(axis for axis in axes if not isinstance(axis, int)))

    def _terms(self, axis: Axis) -> list[list[str]] | None:
        """Exporters write a size that follows from others as a sum of products of their names."""
        if not isinstance(axis, str) or not re.search("[+*]", axis):
            return None
        terms = [[word.strip() for word in term.split("*")] for term in axis.split("+")]
        words = (word for term in terms for word in term)
        return (
            terms
            if all(w in self._symbols or re.fullmatch("[0-9]{1,9}", w) for w in words)
            else None
        )

    def _size(self, axis: Axis | int, sizes: Sizes) -> int:
        if isinstance(axis, int):
            return axis
        if axis not in sizes and (terms := self._terms(axis)):
            return sum(
                math.prod(int(word) if word.isdecimal() else sizes.get(word, 1) for word in term)
                for term in terms
            )
        return sizes.get(axis, 1)

    def _resolved(self, guesses: Sizes) -> tuple[dict[str, Shape], int]:
        """The shapes, and the length of the cache."""
        sizes, past = {**guesses, **self._settled}, 0
        if self._caches:
            # The mask covers the cache and the new tokens, whatever its dimension is called.
            new = self._size(self._axes("input_ids")[1], sizes)
            mask = self._axes("attention_mask")[1]
            total = mask if isinstance(mask, int) else self._settled.get(mask, new)
            past = next(
                (sizes[axis] for axis in self._caches if axis in sizes), max(total - new, 0)
            )
            sizes = dict.fromkeys(self._caches, past) | sizes
        shapes = {
            name: self._shapes.get(name, tuple(self._size(a, sizes) for a in self._axes(name)))
            for name in self._missing
        }
        if self._caches and self._mask_follows():
            shapes["attention_mask"] = (shapes["attention_mask"][0], past + new)
        return shapes, past

    def _mask_follows(self) -> bool:
        is_open = "attention_mask" in self._missing and "attention_mask" not in self._shapes
        return is_open and not isinstance(self._axes("attention_mask")[1], int)

    def _guessed(self) -> dict[str, dict[int, Axis]]:
        """By input and position."""
        guessed = {
            name: {
                i: axis
                for i, axis in enumerate(self._axes(name))
                if not isinstance(axis, int) and axis not in self._settled and not self._terms(axis)
            }
            for name in self._missing
            if name not in self._shapes
        }
        if self._caches and self._mask_follows():
            guessed["attention_mask"].pop(1, None)
        if not self._settled.keys().isdisjoint(self._caches):
            guessed = {
                name: {i: axis for i, axis in axes.items() if axis not in self._caches}
                for name, axes in guessed.items()
            }
        return {name: axes for name, axes in guessed.items() if axes}

    @property
    def has_guessed(self) -> bool:
        return bool(self._guessed())

    def inputs(self, guesses: Sizes | None = None) -> dict[str, Any]:
        random, made = np.random.default_rng(self._seed), {}
        shapes, past = self._resolved(guesses or {})
        for name, shape in shapes.items():
            try:
                array = _values(random, name, self._specs[name], shape, past)
            except (ValueError, MemoryError) as error:
                raise InputError(f"input {quoted(name)} is too large at {shape}") from error
            made[name] = [array] if self._specs[name].kind == "sequence" else array
        return made

    def other_guesses(self) -> Iterator[Sizes]:
        """For a model that refuses the first: one size for some dimensions, small sizes first."""
        guessed = self._guessed()
        batches = {axes[0] for axes in guessed.values() if 0 in axes}
        inner = [set(axes.values()) - batches for axes in guessed.values()]
        groups = dict.fromkeys(map(frozenset, (*inner, set[Axis]().union(*inner), batches)))
        colours = {
            axes[1]: 3 for name, axes in guessed.items() if 1 in axes and len(self._axes(name)) == 4
        }
        seen = [self._resolved({})[0]]
        for size in dict.fromkeys((*sorted(self._settled.values()), *_USUAL_SIZES)):
            for group in groups:
                for guesses in (dict.fromkeys(group, size), dict.fromkeys(group, size) | colours):
                    shapes = self._resolved(guesses)[0]
                    elements = sum(map(math.prod, shapes.values()))
                    if shapes not in seen and elements <= _MOST_TRIED_ELEMENTS:
                        seen.append(shapes)
                        yield guesses

    def advice(self) -> str:
        """The arguments that would settle the guesses."""
        words: dict[str, None] = {}
        for name, axes in self._guessed().items():
            if not set(self._caches[1:]).isdisjoint(axes.values()):
                continue  # The first length that is given serves the whole cache.
            if all(isinstance(axis, str) for axis in axes.values()):
                words |= {f"--dim {shlex.quote(f'{axis}=N')}": None for axis in axes.values()}
            else:
                sizes = (str(a) if isinstance(a, int) else "N" for a in self._axes(name))
                words[f"--shape {shlex.quote(name + '=' + 'x'.join(sizes))}"] = None
        return " ".join(words)
