"""Tuning on a device, whose backend times its own routes."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

from graphkiln._base.imports import importing
from graphkiln.benchmark import accuracy
from graphkiln.model import Model
from graphkiln.search import contest, timing
from graphkiln.search.report import Change, Report, Trial

_MOST_PATIENCE = 5  # seconds


def retime(
    model: Model, feeds: Mapping[str, Any], budget: float, show: Callable[[str], None]
) -> tuple[Model, Report]:
    """Loads the model again, to time every route afresh, at length, and however small."""
    with importing:
        from graphkiln.devices import open_device

    start, best = time.monotonic(), model
    report = Report(model._device, model._core.threads(), problems=1)
    expected = model.run(feeds)
    report.ending = "interrupted"
    with contextlib.suppress(KeyboardInterrupt):
        show(f"Timing the routes on {model._device}")
        falls_back = any(place.reason for place in model.placement)
        precision = model._compiler.options.precision
        opened = open_device(model._device, falls_back, precision, afresh=True)
        tuned = Model(model._compiler, model._device, opened)
        error = accuracy.error(tuned.run(feeds), expected)
        patience = min(start + budget - time.monotonic(), _MOST_PATIENCE)
        race = timing.race(model, tuned, feeds, patience)
        speedup, is_kept = race.before / race.after, race.is_won and error <= contest.TOLERANCE
        change = Change(
            ("every node",), "the routes of a load", "those timed afresh", "passed trials", speedup
        )
        report.trials = [Trial((change,), error, speedup, race.noise, is_kept)]
        report.candidates = report.problems_searched = 1
        report.ending = "finished"
        if is_kept:
            best, report.speedup = tuned, speedup
    report.seconds = time.monotonic() - start
    return best, report
