"""The way from a model's source to a compiled model."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from graphkiln import _core, _kiln
from graphkiln._graphs import all_nodes
from graphkiln._names import name_of, several
from graphkiln.errors import InputError, ModelError
from graphkiln.rewriting import Pass, Rule, builtin_names


class OwnKernels(NamedTuple):
    """What `graphkiln.custom` has for one type of node."""

    owner: object
    rule: object
    plan: Callable[..., object]
    claims: Callable[[_core.Node], bool] | None  # for a built-in operator


OWN_KERNELS: dict[str, OwnKernels] = {}


def _check_rule(rule: Rule) -> None:
    """Refuses a pattern that could never match, since nothing else would tell."""
    if not callable(rule.replace) or not all(isinstance(text, str) for text in rule.patterns):
        raise InputError(f'rule "{rule.name}" must be a function, with patterns that are strings')
    known = {kind for kind, _, form in _core.operators() if form != "composite"}
    for text in rule.patterns:
        try:
            _core.Graph().simplify((), [(rule.name, text, rule.replace)])
        except ModelError as error:
            raise InputError(f'rule "{rule.name}": {error} in {text!r}') from None
        for kind in re.findall(r"([^ (),:?*]+)[ *]*\(", text):
            if kind not in known and kind not in OWN_KERNELS:
                raise InputError(
                    f'rule "{rule.name}" can never match: {kind} is not an operator, or is one '
                    "that is replaced by others at import"
                )


def _with_shared_outputs(plan: _core.Graph) -> _core.Graph:
    """A file gives a value its second name by an Identity, which would hide a cache's Concat."""
    for value in plan.outputs:
        if (node := value.producer) and node.type == "Identity":
            source = node.inputs[0]
            if source and source.is_output:
                plan.replace(value, source)
    return plan


class Recipe(NamedTuple):
    """Makes a model's graph anew at any stage.

    A loaded model keeps only its packed weights, so exports and reports start from here again.
    """

    threads: int
    optimize: bool
    rules: tuple[Rule, ...] = ()
    passes: tuple[Pass, ...] = ()
    disabled: tuple[str, ...] = ()
    imported: Callable[[], _core.Graph] = _core.Graph
    description: Callable[[], dict[str, Any]] = dict
    # From a .kiln file: the lowered graph, if that suits this process, and what tuning found.
    plan: Callable[[], _core.Graph] | None = None
    tuning: bytes = b""
    memory_limit: int | None = None
    mmap: bool = False
    kernels: tuple[tuple[str, OwnKernels], ...] = ()

    @staticmethod
    def checked(
        threads: int,
        optimize: bool,
        rules: Iterable[Rule],
        passes: Iterable[Pass],
        disable: Iterable[str],
    ) -> "Recipe":
        rules, passes, disabled = several(rules, Rule), several(passes), several(disable)
        if not all(isinstance(rule, Rule) for rule in rules):
            raise InputError("each of `rules` must come from graphkiln.rewriting.rule")
        if not all(map(callable, passes)):
            raise InputError("each of `passes` must be a function that takes a graph")
        if (rules or passes) and not optimize:
            raise InputError("rules and passes do not run with optimize=False")
        for rule in rules:
            _check_rule(rule)
        recipe = Recipe(threads, optimize, rules, passes, disabled, kernels=(*OWN_KERNELS.items(),))
        known = recipe.names()
        for name in disabled:
            if name not in known:
                raise InputError(f"no rule or pass is named {name!r}; there are {', '.join(known)}")
        return recipe

    def names(self) -> list[str]:
        """Every rule and pass that can be switched off."""
        return [*builtin_names(), *(rule.name for rule in self.rules), *map(name_of, self.passes)]

    @property
    def overrides_built_ins(self) -> bool:
        return any(entry.claims for _, entry in self.kernels)

    @property
    def planners(self) -> dict[str, Callable[..., object]]:
        return {kind: entry.plan for kind, entry in self.kernels}

    def reading(self, source: _core.Source) -> "Recipe":
        if not _kiln.is_kiln(source):
            return self._replace(imported=source.graph, description=source.description)
        file = _kiln.KilnFile(source)
        graph = file.graph()
        as_compiled = self.optimize and not (self.rules or self.passes or self.disabled)
        plan = file.plan() if as_compiled and not self.overrides_built_ins else None
        return self._replace(
            imported=graph.graph,
            description=graph.description,
            disabled=tuple(dict.fromkeys((*self.disabled, *file.disabled()))),
            plan=plan.graph if plan else None,
            tuning=file.section("tuning"),
        )

    def simplified(self) -> _core.Graph:
        """The graph as a backend gets it, which is as imported if `optimize` is off."""
        graph = self.imported()
        self._check_operators(graph)
        if not self.optimize:
            return graph
        rules = [(name, text, replace) for name, texts, replace in self.rules for text in texts]
        graph.simplify(self.disabled, rules, self.threads)
        for edit in self.passes:
            if name_of(edit) not in self.disabled:
                edit(graph)
                graph.simplify(self.disabled, rules, self.threads)
        if self.rules or self.passes:
            self._check_operators(graph)
        return graph

    def _check_operators(self, graph: _core.Graph) -> None:
        """A graph is made with today's shape rules, which may not be those of the loaded model."""
        changed = {
            kind for kind, was in self.kernels if OWN_KERNELS.get(kind, was).rule is not was.rule
        }
        for node in all_nodes(graph) if changed else ():
            if node.type in changed:
                raise InputError(
                    f"{node.type} has been defined anew since the model was loaded; load it again"
                )

    def standard(self) -> _core.Graph:
        """The simplified graph without the one operator of our own that a search leaves in it."""
        graph = self.simplified()
        if any(node.type.startswith("ai.graphkiln.") for node in graph.nodes):
            from graphkiln.search.standard import expand_sums

            expand_sums(graph)
        return graph

    def compile(self, device: _core.Device | None) -> _core.Model:
        plan = self.plan if device is None else None
        if plan:
            graph = _with_shared_outputs(plan())
        else:
            graph = self.simplified() if device is None else self.standard()
        claims = {kind: entry.claims for kind, entry in self.kernels if entry.claims}
        for node in all_nodes(graph) if claims else ():
            if node.type in claims and claims[node.type](node):
                node.reserve()
        return _core.compile(
            graph,
            self.threads,
            self.optimize,
            device,
            self.disabled,
            not plan,
            self.planners,
            self.mmap,
        )
