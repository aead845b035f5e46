"""Takes a model's source through import, simplification and lowering."""

from collections.abc import Callable
from typing import Any, NamedTuple

from graphkiln import _core
from graphkiln._base.graphs import all_nodes
from graphkiln._base.imports import importing
from graphkiln._base.names import name_of
from graphkiln._engine import kiln
from graphkiln._engine.options import CUSTOM_KERNELS, PRECISIONS, LoadOptions
from graphkiln.errors import InputError


def _with_shared_outputs(plan: _core.Graph) -> _core.Graph:
    """A file gives a value its second name by an Identity, which would hide a cache's Concat."""
    for value in plan.outputs:
        if (node := value.producer) and node.type == "Identity":
            source = node.inputs[0]
            if source and source.is_output:
                plan.replace(value, source)
    return plan


def _without_sums(graph: _core.Graph) -> _core.Graph:
    if any(node.type.startswith("ai.graphkiln.") for node in graph.nodes):
        with importing:
            from graphkiln._engine.affine_sum import expand_sums

        expand_sums(graph)
    return graph


class Compiler(NamedTuple):
    """Makes one model's graph anew at any stage.

    A loaded model keeps only its packed weights, so exports and reports start from here again.
    """

    options: LoadOptions
    imported: Callable[[], _core.Graph]
    description: Callable[[], dict[str, Any]] = dict
    # From a .kiln file: the lowered graph, if that suits this process, and what tuning found.
    plan: Callable[[], _core.Graph] | None = None
    tuning: bytes = b""

    @staticmethod
    def reading(source: _core.Source, options: LoadOptions) -> "Compiler":
        if not kiln.is_kiln(source):
            return Compiler(options, source.graph, source.description)
        file = kiln.KilnFile(source)
        graph = file.graph()
        as_compiled = options.optimize and not (options.rules or options.passes or options.disabled)
        precision, layers = file.precisions()
        if options.precision not in (None, precision):
            as_compiled = False
        elif options.optimize:
            options = options._replace(precision=precision, layer_precisions=layers)
        plan = file.plan() if as_compiled and not options.overrides_built_ins else None
        disabled = tuple(dict.fromkeys((*options.disabled, *file.disabled())))
        return Compiler(
            options._replace(disabled=disabled),
            graph.graph,
            graph.description,
            plan.graph if plan else None,
            file.section("tuning"),
        )

    def with_options(self, **changes: Any) -> "Compiler":
        return self._replace(options=self.options._replace(**changes))

    def simplified(self) -> _core.Graph:
        """The graph as a backend gets it, which is as imported if `optimize` is off."""
        graph, options = self.imported(), self.options
        self._check_operators(graph)
        if not options.optimize:
            return graph
        rules = [(name, text, replace) for name, texts, replace in options.rules for text in texts]
        graph.simplify(options.disabled, rules, options.threads)
        for edit in options.passes:
            if name_of(edit) not in options.disabled:
                edit(graph)
                graph.simplify(options.disabled, rules, options.threads)
        if options.rules or options.passes:
            self._check_operators(graph)
        return graph

    def _check_operators(self, graph: _core.Graph) -> None:
        """A graph is made with today's shape rules, which may not be those of the loaded model."""
        changed = {
            kind
            for kind, was in self.options.kernels
            if CUSTOM_KERNELS.get(kind, was).rule is not was.rule
        }
        for node in all_nodes(graph) if changed else ():
            if node.type in changed:
                raise InputError(
                    f"{node.type} has been defined anew since the model was loaded; load it again"
                )

    def standard(self) -> _core.Graph:
        """The simplified graph without operators of our own."""
        graph, options = self.simplified(), self.options
        if graph.decompose() and options.optimize:
            graph.simplify(options.disabled, [], options.threads)
        return _without_sums(graph)

    def for_devices(self) -> _core.Graph:
        """The simplified graph, less what only the CPU has kernels for."""
        return _without_sums(self.simplified())

    def compile(self, device: _core.Device | None) -> _core.Model:
        options, plan = self.options, self.plan if device is None else None
        if plan:
            graph = _with_shared_outputs(plan())
        else:
            graph = self.simplified() if device is None else self.for_devices()
        claims = {kind: entry.claims for kind, entry in options.kernels if entry.claims}
        for node in all_nodes(graph) if claims else ():
            if node.type in claims and claims[node.type](node):
                node.reserve()
        return _core.compile(
            graph,
            options.threads,
            options.optimize,
            device,
            options.disabled,
            not plan,
            options.planners,
            options.mmap,
            PRECISIONS[options.precision] if options.precision else _core.Precision.AS_FILE,
            {
                origin.encode(errors="surrogateescape"): PRECISIONS[name]
                for origin, name in options.layer_precisions
            },
        )
