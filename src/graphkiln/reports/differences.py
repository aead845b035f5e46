"""Compares a model with a reference, and traces a difference to a node and a rule, or to rounding.

An error that has passed through many nodes says little about any of them. So the reference computes
each node from the model's own operands, and only what a nudge to those cannot explain is a fault.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln import Model, _core
from graphkiln._core import Graph, Value
from graphkiln.benchmark.accuracy import error
from graphkiln.devices import open_device
from graphkiln.errors import Error
from graphkiln.loading import from_graph
from graphkiln.reports import sensitivity
from graphkiln.reports.references import Graphkiln, Reference, Values, cut, named

# Of the intermediate results that are held at one time, for each of the engines.
_BATCH_BYTES = 256 << 20
_RANDOM = ("Random", "Multinomial", "Bernoulli")


class _Fault(NamedTuple):
    value: str
    error: float
    operands: Values
    expected: Any


def _is_random(node: _core.Node) -> bool:
    bodies = (body for body in node.attributes.values() if isinstance(body, Graph))
    return node.type.startswith(_RANDOM) or any(_is_random(n) for b in bodies for n in b.nodes)


class _Search:
    def __init__(
        self,
        model: Model,
        reference: Reference,
        feeds: Values,
        tolerance: float,
        show: Callable[[str], None],
    ) -> None:
        self.model, self.reference, self.feeds = model, reference, feeds
        self.tolerance, self.show, self.threads = tolerance, show, model._core.threads()
        self.imported = model._compiler.imported()
        self.originals = named(self.imported)
        # On the CPU this is the lowered graph, so that looking undoes no fusion.
        self.graph = model._core.graph() if model._device == "cpu" else model._compiler.simplified()
        self.values = named(self.graph)
        self.shared = [
            name
            for name, value in self.values.items()
            if name in self.originals and name in reference.names and value.producer
        ]
        # Where the imported graph can be cut, at tensors that the model holds too.
        self.cuts = {
            value: name
            for name in self.shared
            if (value := self.originals[name]).dtype is not None and not value.codes[2]
            if value.producer
        }
        self.random = {node for node in self.imported.nodes if _is_random(node)}
        self.checked = 0

    def _upstream(self, names: Iterable[str]) -> tuple[list[str], bool]:
        """The nearest shared values before these, and whether a random node lies between."""
        pending, seen, found = [self.originals[name] for name in names], set[Value](), []
        is_random = False
        while pending:
            if node := pending.pop().producer:
                is_random |= node in self.random
                for value in node.inputs:
                    if value and value not in seen:
                        seen.add(value)
                        if value in self.cuts:
                            found.append(self.cuts[value])
                        else:
                            pending.append(value)
        return found, is_random

    def _batches(self) -> Iterator[list[str]]:
        sizes = {b.value: b.bytes for b in self.model.memory_plan(self.feeds).buffers}
        batch, total, size = list[str](), 0, 0
        for name in self.shared:
            if self.random and self._upstream([name])[1]:
                continue
            size = sizes.get(name, size)  # A view is about as large as what came before it.
            if batch and total + size > _BATCH_BYTES:
                yield batch
                batch, total = [], 0
            batch.append(name)
            total += size
        if batch:
            yield batch

    def _own(self, names: Sequence[str]) -> Values:
        """The model's results of these names."""
        model, options = self.model, self.model._compiler.options
        exposed, _ = cut(self.graph, names, {}, {})
        if model._device != "cpu":
            device, precision = model._device, options.precision
            probe = from_graph(exposed, device, self.threads, False, "cpu", precision=precision)
        else:
            core = _core.compile(
                exposed, self.threads, options.optimize, None, [], False, options.planners
            )
            probe = Model(model._compiler, core=core)
        return probe.run(self.feeds)

    def _operands(self, names: Sequence[str], own: Values) -> Values:
        # A float16 model's results may be held in float32.
        return {
            name: np.asarray(own[name], self.originals[name].dtype)
            for name in self._upstream(names)[0]
        }

    def unexplained(
        self, actual: Values, expected: Values, operands: Values
    ) -> tuple[list[str], dict[str, float]]:
        """As in `sensitivity`, for the part of the model between `operands` and `expected`."""
        part, feeds = cut(self.imported, list(expected), self.feeds, operands)
        is_same = isinstance(self.reference, Graphkiln) and self.reference.is_unoptimized
        still = expected if is_same else None
        return sensitivity.unexplained(part, feeds, actual, expected, self.threads, still)

    def first_fault(self) -> _Fault | None:
        batches = list(self._batches())
        for names in batches:
            last, count = self.checked + len(names), sum(map(len, batches))
            self.show(f"Checking nodes {self.checked + 1} to {last} of {count}, each on its own")
            own = self._own([*names, *self._upstream(names)[0]])
            expected = self.reference.compute(names, self.feeds, self._operands(names, own))
            errors = {name: error(own[name], expected[name]) for name in names}
            if suspects := [name for name in names if errors[name] > self.tolerance]:
                self.show(f"Nudging the operands of {len(suspects)} of them")
                expected = {name: expected[name] for name in suspects}
                for name in self.unexplained(own, expected, self._operands(suspects, own))[0]:
                    return _Fault(name, errors[name], self._operands([name], own), expected[name])
            self.checked = last
        return None

    def rule(self, graph: Graph, feeds: Values, differs: Callable[[Values], bool]) -> str | None:
        """Switches the rules on one after another, and bisects for the first that `differs`."""
        compiler, device = self.model._compiler, self.model._device
        compiler, options = compiler._replace(imported=graph.copy, plan=None), compiler.options
        rules = [name for name in options.names() if name not in options.disabled]

        def differs_with(count: int) -> bool:
            self.show(f"Looking for the rule: trying {count} of {len(rules)}")
            trial = compiler.with_options(disabled=(*options.disabled, *rules[count:]))
            try:
                opened = None if device == "cpu" else open_device(device, True, options.precision)
                return differs(Model(trial, device, opened).run(feeds))
            except Error:
                return True

        if not options.optimize or not differs_with(len(rules)):
            return None
        count = bisect.bisect_left(range(len(rules)), True, key=differs_with)
        return rules[count - 1] if count else None

    def rule_behind(self, fault: _Fault) -> str | None:
        """Only the faulty node is compiled and run for each trial."""
        part, feeds = cut(self.imported, [fault.value], self.feeds, fault.operands)
        least = max(self.tolerance, min(fault.error, 1) / 2)
        return self.rule(part, feeds, lambda got: error(got[fault.value], fault.expected) > least)

    def explanation(self, actual: Values, expected: Values) -> dict[str, Any]:
        """For outputs that are all beyond the tolerance."""
        try:
            fault = self.first_fault()
            is_sound = fault is None
        except Error as failure:  # As when a wrong shape makes the next node fail.
            self.show(f"The nodes cannot be checked on their own: {failure}")
            fault, is_sound, self.checked = None, False, 0
        report: dict[str, Any] = {"checked": self.checked}
        if fault:
            node = self.values[fault.value].producer
            assert node
            first = {"node": node.origin, "value": fault.value, "error": fault.error}
            report["first"] = first | {"made_by": node.rule}
            if rule := self.rule_behind(fault):
                return report | {"cause": "rule", "rule": rule}
        if self.random:
            return report | {"cause": "random" if is_sound else "kernel"}
        self.show("Nudging the model's inputs and constants")
        left, noise = self.unexplained(actual, expected, {})
        report["noise"] = max(noise.values())
        if is_sound and not left:
            return report | {"cause": "rounding"}
        # The errors of many nodes add up, or the rule needs more of the model than one node.
        bounds = {name: max(self.tolerance, sensitivity.MARGIN * noise[name]) for name in left}
        rule = self.rule(
            self.imported,
            self.feeds,
            lambda got: any(error(got[name], expected[name]) > bounds[name] for name in left),
        )
        return report | {"cause": "rule" if rule else "kernel", "rule": rule}


def compare(
    model: Model,
    reference: Reference,
    feeds: Values,
    tolerance: float,
    show: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Each output's error. A difference has a `cause`: rule, kernel, rounding or random."""
    show("Running the model")
    actual = model.run(feeds)
    show("Running the reference")
    expected = reference.compute(list(model.outputs), feeds, {})
    errors = {name: error(actual[name], expected[name]) for name in expected}
    beyond = {name: expected[name] for name in errors if errors[name] > tolerance}
    report = {"agrees": not beyond, "tolerance": tolerance, "errors": errors}
    if not beyond:
        return report
    search = _Search(model, reference, feeds, tolerance, show)
    return report | dict.fromkeys(("first", "rule", "noise")) | search.explanation(actual, beyond)
