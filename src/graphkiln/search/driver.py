"""Goes through a model's problems, and keeps what wins in the whole model."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from graphkiln._core import Graph
from graphkiln.benchmark import accuracy
from graphkiln.errors import InputError, UnsupportedError
from graphkiln.model import Model
from graphkiln.search import cache, contest, timing
from graphkiln.search.contest import Candidate, Contest
from graphkiln.search.emission import Emitter
from graphkiln.search.expressions import Stage, describe
from graphkiln.search.problems import Problem, data_and_weights, find_problems
from graphkiln.search.report import Change, Report, Trial

# Smaller shares of the model's time drown in noise, so such gains are tried together.
_SMALL_GAIN = 0.02
_LEAST_PATIENCE, _PATIENCE = 1.5, 0.03  # for one trial: in seconds, and as a share of the budget
_RESERVE = 0.15  # of the budget, for the last trial


class _OutOfTimeError(Exception):
    pass


class _Proposal(NamedTuple):
    problem: Problem
    candidate: Candidate
    change: Change


class _Best(NamedTuple):
    model: Model
    proposals: tuple[_Proposal, ...]
    trials: tuple[Trial, ...]


def _apply(graph: Graph, proposals: tuple[_Proposal, ...]) -> None:
    nodes, emitter = graph.nodes, Emitter(graph)
    places = {place: proposal for proposal in proposals for place in proposal.problem.nodes}
    for place, (problem, (program, _, settings), _) in sorted(places.items()):
        node = nodes[place]
        name = node.origin.partition('"')[2].partition('"')[0]
        if program is problem.stage:
            attributes = {k: v for k, v in node.attributes.items() if k not in cache.CHOICES}
            result = graph.add(node.type, *node.inputs, name=name, **attributes | dict(settings))
        else:
            if isinstance(program, Stage):
                program = contest.with_settings(program, dict(settings))
            bias = node.inputs[2] if node.inputs[2:] else None
            x, _ = data_and_weights(node)
            result = emitter.add_instead(
                problem.stage, program, x, problem.nodes[place], bias, name
            )
        graph.replace(node.outputs[0], result)
    graph.tidy()


def check_request(model: Model, budget: float, show: Callable[[str], None]) -> None:
    if not isinstance(model, Model):
        raise InputError(f"the search takes a model from graphkiln.load, not {model!r:.80}")
    if not callable(show):
        raise InputError(f"progress must be a function that takes a line, not {show!r}")
    if not isinstance(budget, int | float) or not budget > 0:
        raise InputError(f"the budget must be a positive number of seconds, not {budget!r}")


class Search:
    def __init__(
        self, model: Model, feeds: Mapping[str, Any], budget: float, show: Callable[[str], None]
    ) -> None:
        check_request(model, budget, show)
        if model._opened is not None or not model._compiler.options.optimize:
            raise UnsupportedError('the search needs a model that is optimized for "cpu"')
        self._start, self._budget = time.monotonic(), budget
        self._feeds, self._show = feeds, show
        self._expected = model.run(feeds)
        self._graph = model._compiler.simplified()
        self._compiler = model._compiler.with_options(rules=(), passes=())._replace(plan=None)
        # One assignment replaces it, so an interruption leaves it whole.
        self._best = _Best(model, (), ())
        self._report = Report(cache.this_device(), model._core.threads())

    def run(self, rewrite: bool) -> tuple[Model, Report]:
        report, original = self._report, self._best.model
        try:
            small: list[_Proposal] = []
            try:
                self._search(rewrite, small)
            except _OutOfTimeError:
                report.ending = "out of time"
            if small and self._seconds_left() > 0:
                self._try(*small)
        except KeyboardInterrupt:
            report.ending = "interrupted"
        model, proposals, trials = self._best
        report.trials = list(trials)
        if proposals:
            # The trials that won were also the lucky ones, so their product overstates the gain.
            with contextlib.suppress(KeyboardInterrupt):
                race = self._race(original, model)
                if race.after < race.before:
                    report.speedup = race.before / race.after
                else:
                    model, report.undone_at = original, race.before / race.after
        report.seconds = time.monotonic() - self._start
        if model is not original:
            record = json.dumps({"version": cache.VERSION} | dataclasses.asdict(report))
            model._compiler = model._compiler._replace(tuning=record.encode())
        return model, report

    def _seconds_left(self) -> float:
        return self._start + self._budget - time.monotonic()

    def _step(self) -> None:
        report = self._report
        if self._seconds_left() < _RESERVE * self._budget:
            raise _OutOfTimeError
        place = f"Problem {report.problems_searched + 1} of {report.problems}"
        self._show(
            f"{place}: {len(self._best.proposals)} changed, {self._seconds_left():.0f} s left"
        )

    def _race(self, holder: Model, challenger: Model) -> timing.Race:
        patience = max(_LEAST_PATIENCE, _PATIENCE * self._budget)
        return timing.race(holder, challenger, self._feeds, min(patience, self._seconds_left()))

    def _search(self, rewrite: bool, small: list[_Proposal]) -> None:
        report = self._report
        problems, report.skipped = find_problems(self._graph, self._feeds, report.threads)
        report.problems = len(problems)
        report.problems_with_free_sizes = sum(rewrite and not p.is_fixed for p in problems)
        precision = self._compiler.options.precision
        tuned = cache.TuningCache(report.device, report.threads, precision=precision)
        whole = timing.seconds(self._best.model, self._feeds)
        for problem in problems:
            self._step()
            weights = next(iter(problem.nodes.values()))
            held = Contest(problem.stage, weights, report.threads, self._step, precision)
            others = contest.candidates(problem.stage) if rewrite and problem.is_fixed else ()
            try:
                for candidate in others:
                    held.challenge(candidate)
                held.tune(tuned)
            except _OutOfTimeError:
                report.ending = "out of time"
            report.candidates += held.tried
            if (race := held.outcome()) and race.is_won:
                proposal = self._proposal(problem, held.best, race)
                saving = len(problem.nodes) * (race.before - race.after)
                is_large = saving >= _SMALL_GAIN * whole and report.ending == "finished"
                if not is_large or self._try(proposal).is_undecided:
                    small.append(proposal)
            report.problems_searched += 1

    def _proposal(self, problem: Problem, candidate: Candidate, race: timing.Race) -> _Proposal:
        nodes = self._graph.nodes
        after = [describe(candidate.program), *(f"{k}={v}" for k, v in candidate.settings)]
        why = candidate.why_equal
        if candidate.program is not problem.stage:
            why += "; passed the exact test"
        origins = tuple(nodes[place].origin for place in problem.nodes)
        change = Change(
            origins, describe(problem.stage), ", ".join(after), why, race.before / race.after
        )
        return _Proposal(problem, candidate, change)

    def _try(self, *added: _Proposal) -> Trial:
        holder, proposals, trials = self._best
        graph = self._graph.copy()
        _apply(graph, proposals + added)
        model = Model(self._compiler._replace(imported=graph.copy))
        error = accuracy.error(model.run(self._feeds), self._expected)
        race = self._race(holder, model)
        is_kept = race.is_won and error <= contest.TOLERANCE
        changes = tuple(proposal.change for proposal in added)
        trials += (Trial(changes, error, race.before / race.after, race.noise, is_kept),)
        self._best = (
            _Best(model, proposals + added, trials) if is_kept else _Best(holder, proposals, trials)
        )
        return trials[-1]
