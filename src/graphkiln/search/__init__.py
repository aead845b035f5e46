"""Tries other programs and settings for a model's products and convolutions, on this machine.

    faster, report = graphkiln.search.search(model, feeds, budget=60)

`feeds` are sample inputs. Both functions return the best model so far when the budget, in seconds,
runs out or Ctrl-C is pressed; that is `model` itself if nothing was faster. `progress` gets a line
of text before each step.
"""

from collections.abc import Callable, Mapping
from typing import Any

from graphkiln.model import Model
from graphkiln.search.driver import Search, check_request
from graphkiln.search.report import Report
from graphkiln.search.routes import retime

__all__ = ["Report", "search", "tune"]

DEFAULT_BUDGET = 300


def search(
    model: Model,
    feeds: Mapping[str, Any],
    budget: float = DEFAULT_BUDGET,
    progress: Callable[[str], None] = lambda _: None,
) -> tuple[Model, Report]:
    """Rewrites and tunes a model, and keeps only what is verified and measured faster."""
    return Search(model, feeds, budget, progress).run(rewrite=True)


def tune(
    model: Model,
    feeds: Mapping[str, Any],
    budget: float = DEFAULT_BUDGET,
    progress: Callable[[str], None] = lambda _: None,
) -> tuple[Model, Report]:
    """Times each node's kernels and tilings, or its routes on a device, and rewrites nothing."""
    check_request(model, budget, progress)
    if model._opened is not None:
        return retime(model, feeds, budget, progress)
    return Search(model, feeds, budget, progress).run(rewrite=False)
