"""A model in float32 and at any mix of precisions, on a user's samples."""

import collections
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from graphkiln import _core
from graphkiln._base.graphs import all_nodes
from graphkiln._engine.options import NARROW
from graphkiln.benchmark import accuracy
from graphkiln.errors import InputError, UnsupportedError
from graphkiln.model import Model
from graphkiln.precision import layers
from graphkiln.precision.report import Layer, Report
from graphkiln.search import timing

Feeds: TypeAlias = Mapping[str, Any]
Samples: TypeAlias = Feeds | Iterable[Feeds]

# These many samples rank the layers. All of them count for a model's error.
RANKING_SAMPLES = 3
_PATIENCE = 2  # seconds, for timing


class Study:
    def __init__(self, model: Model, samples: Samples, show: Callable[[str], None]) -> None:
        if not isinstance(model, Model):
            raise InputError(f"the model must come from graphkiln.load, not be {model!r:.80}")
        if not callable(show):
            raise InputError(f"progress must be a function that takes a line, not {show!r}")
        if model._opened is not None:
            raise UnsupportedError('layers have precisions of their own only on "cpu"')
        if model.precision not in NARROW:
            raise InputError('the model must be loaded with a precision of "16-bit" or "8-bit"')
        is_one = isinstance(samples, Mapping) or not isinstance(samples, Iterable)
        self.samples: list[Any] = [samples] if is_one else list(samples)
        if not self.samples or not all(isinstance(feeds, Mapping) for feeds in self.samples):
            raise InputError("samples are a dict of inputs by name, or a list of such dicts")
        self.precision, self.show = model.precision, show
        self._compiler = model._compiler._replace(plan=None)
        show("Computing in float32")
        self._graph = self._compiler.simplified()
        self.exact = self.trial("32-bit")
        self._expected = [self.exact.run(feeds) for feeds in self.samples]
        self._exact_kernels, self.flops = self._profile(self.exact)

    def trial(
        self, precision: str, own: Mapping[str, str] = {}, graph: _core.Graph | None = None
    ) -> Model:
        """Starts from the simplified graph, or from a part of it."""
        compiler = self._compiler.with_options(
            rules=(), passes=(), precision=precision, layer_precisions=tuple(own.items())
        )
        return Model(compiler._replace(imported=(graph or self._graph).copy))

    def loaded(self, precision: str, own: Mapping[str, str] = {}) -> Model:
        """Like a trial, but holds no weights besides the packed ones."""
        compiler = self._compiler.with_options(
            precision=precision, layer_precisions=tuple(own.items())
        )
        with _core.MemoryLimit(int(compiler.options.memory_limit or 0)):
            return Model(compiler)

    def errors(self, model: Model, order: float = math.inf) -> Iterator[float]:
        """For one sample after another."""
        for feeds, expected in zip(self.samples, self._expected, strict=True):
            yield accuracy.error(model.run(feeds), expected, order)

    def _profile(self, model: Model) -> tuple[dict[str, set[str]], collections.Counter[str]]:
        """How each layer computes, and its operations."""
        kernels, flops = collections.defaultdict(set), collections.Counter[str]()
        for feeds in self.samples:
            for layer, _, _, work, _, kernel, _ in model._core.profile(
                model._executable.ordered(feeds)
            ):
                flops[layer] += work
                if kernel:
                    kernels[layer].add(kernel)
        # A table that is only looked up in has no micro-kernel, and may be narrow too.
        for node in all_nodes(model._core.graph()):
            if node.type == "Gather" and node.inputs[0].constant is not None:
                kernels[node.origin].add(str(node.inputs[0].dtype))
        return kernels, flops

    def narrow_layers(self, model: Model) -> list[str]:
        """Those that compute otherwise than in float32, in running order."""
        kernels, flops = self._profile(model)
        return [layer for layer in flops if kernels.get(layer) != self._exact_kernels.get(layer)]

    def own_errors(
        self, names: Collection[str], precision: str, own: Mapping[str, str] = {}
    ) -> dict[str, float]:
        return layers.own_errors(
            self._graph,
            dict.fromkeys(names),
            self.samples[:RANKING_SAMPLES],
            lambda graph: self.trial("32-bit", graph=graph),
            lambda graph: self.trial(precision, own, graph),
            lambda line: self.show(f"{line} at {precision}"),
        )

    def report(self, model: Model) -> Report:
        self.show("Comparing with float32")
        errors, cosines = dict.fromkeys(model.outputs, 0.0), dict.fromkeys(model.outputs, 1.0)
        for feeds, expected in zip(self.samples, self._expected, strict=True):
            for name, actual in model.run(feeds).items():
                errors[name] = max(errors[name], accuracy.error(actual, expected[name]))
                cosines[name] = min(cosines[name], accuracy.cosine(actual, expected[name]))
        precision, own = model.precision or self.precision, model.layer_precisions
        found = self.own_errors(self.narrow_layers(model), precision, own)
        ranked = [Layer(name, own.get(name, precision), error) for name, error in found.items()]
        ranked.sort(key=lambda layer: 1 if math.isnan(layer.error) else -layer.error)
        self.show("Timing")
        race = timing.race(self.exact, model, self.samples[0], _PATIENCE)
        return Report(errors, cosines, race.after, race.before, race.noise, ranked)
