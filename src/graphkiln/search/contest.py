"""Finds the fastest program for one problem, timed apart from its model."""

import itertools
from collections.abc import Callable
from collections.abc import Iterator as Stream
from typing import NamedTuple

import numpy as np

from graphkiln._base.affine import AFFINE_SUM
from graphkiln._core import Graph
from graphkiln.benchmark import accuracy
from graphkiln.loading import from_graph
from graphkiln.model import Model
from graphkiln.search import derivation, equivalence, mutation, timing
from graphkiln.search.cache import CHOICES, TuningCache
from graphkiln.search.emission import Emitter, Weights
from graphkiln.search.expressions import Input, Patched, Stage, describe, kernel_of

# The largest difference from the default, as a share of the largest output.
TOLERANCE = 1e-4
_DERIVATIONS, _MUTANTS = 5, 2  # timed per problem
_HOPELESS = 2  # times the best estimate
_PATIENCE = 0.1


class Candidate(NamedTuple):
    program: Stage | Patched
    why_equal: str
    settings: tuple[tuple[str, int], ...] = ()


def candidates(original: Stage) -> Stream[Candidate]:
    """Derived programs, each with another kind of kernel, then corrected mutants."""
    kinds: set[object] = set()
    best = None
    for program, steps, estimate in itertools.islice(derivation.derive(original), 200):
        best = best or estimate
        if len(kinds) == _DERIVATIONS or estimate > _HOPELESS * best:
            break
        kernel = kernel_of(program)
        kind = kernel.operands[1].shape, tuple(a for a in kernel.attributes if a[0] != "pads")
        is_new = kernel.operator != original.operator or kernel.shape != original.shape
        if kind not in kinds and (is_new or kernel.operands[1].shape != original.operands[1].shape):
            yield Candidate(program, f"derived ({'; '.join([*steps, 'match'])})")
        kinds.add(kind)
    for mutant in mutation.mutants(original)[:_MUTANTS]:
        if corrected := mutation.corrected(original, mutant):
            how = "equal as it is" if corrected is mutant else "recomputed where it differs"
            yield Candidate(corrected, f"enumerated, and {how}")


def with_settings(program: Stage, settings: dict[str, int]) -> Stage:
    """The program with more attributes on its kernel."""
    inner = program.operands[0]
    if program.operator == AFFINE_SUM and isinstance(inner, Stage):
        return program._replace(operands=(with_settings(inner, settings),))
    return program._replace(attributes=(*program.attributes, *settings.items()))


def _choices(kernel: Stage) -> list[str]:
    given, filters = dict(kernel.attributes), kernel.operands[1].shape
    if kernel.operator != "Conv":
        return ["block_rows"] if kernel.operator == "MatMul" else []
    if given["group"] == filters[0] > filters[1] == 1:
        return []
    strides = given["strides"]
    is_dense = isinstance(strides, tuple) and strides[-2:] == (1, 1) and given["group"] == 1
    return ["winograd_tile"] * (is_dense and filters[-2:] == (3, 3)) + ["block_rows"]


class Contest:
    """Holds the best program so far. `step` hears of each piece of work, and may end it all."""

    def __init__(
        self,
        original: Stage,
        weights: Weights,
        threads: int,
        step: Callable[[], None],
        precision: str | None = None,
    ) -> None:
        self._original, self._weights, self._threads, self._step = original, weights, threads, step
        self._precision = precision
        x = original.operands[0]
        self._order = [0, *range(2, len(x.shape)), 1] if x.is_image else []
        shape = [x.shape[axis] for axis in self._order] or x.shape
        self._feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        self._holder = self._default = self._compiled(original)
        self._expected = self._default.run(self._feeds)
        self.best = Candidate(original, "the same operator")
        self.tried = 0

    def _compiled(self, program: Stage | Patched) -> Model:
        # Images come and go channel-last, as they do inside a model.
        graph = Graph()
        x = graph.add_input("x", np.dtype("float32"), self._feeds["x"].shape)
        if self._order:
            x = graph.add("Transpose", x, perm=np.argsort(self._order).tolist())
        y = Emitter(graph).add_instead(self._original, program, x, self._weights, None)
        graph.set_outputs({"y": graph.add("Transpose", y, perm=self._order) if self._order else y})
        return from_graph(graph, threads=self._threads, precision=self._precision)

    def challenge(self, candidate: Candidate) -> bool:
        """A candidate becomes the best if it is close in floating point, faster, and equal."""
        self._step()
        self.tried += 1
        program = candidate.program
        if isinstance(program, Stage):
            program = with_settings(program, dict(candidate.settings))
        model = self._compiled(program)
        if (
            not accuracy.error(model.run(self._feeds), self._expected) <= TOLERANCE
            or not timing.race(self._holder, model, self._feeds, _PATIENCE).is_won
        ):
            return False
        is_proven = candidate.program in (self._original, self.best.program)
        if not is_proven and not equivalence.are_equal(self._original, candidate.program):
            return False
        self.best, self._holder = candidate, model
        return True

    def tune(self, cache: TuningCache) -> None:
        """Settles the best kernel's choices one after another, or takes them from the cache."""
        if not isinstance(self.best.program, Stage):
            return
        kernel = kernel_of(self.best.program)
        x, w = kernel.operands
        problem = describe(kernel._replace(operands=(Input("x", x.shape), Input("w", w.shape))))
        if (known := cache.get(problem)) is not None:
            if known:
                self.challenge(self.best._replace(settings=tuple(known.items())))
            return
        for name in _choices(kernel):
            settled = self.best
            for value in CHOICES[name]:
                self.challenge(settled._replace(settings=(*settled.settings, (name, value))))
        cache.put(problem, dict(self.best.settings))

    def outcome(self) -> timing.Race | None:
        """The best against the default, unless they are the same."""
        if self._holder is self._default:
            return None
        return timing.race(self._default, self._holder, self._feeds, _PATIENCE)
