"""Chooses the layers to keep wider, in a number of trials that grows with their logarithm.

Rounding errors are nearly independent, so their squares add. A layer's part of that sum is its own
error, times how much its stretch of the model passes on. The layers are widened in the order of
error saved per operation, and bisection finds how many it takes.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping
from numbers import Real

from graphkiln.errors import InputError
from graphkiln.model import Model
from graphkiln.precision.study import RANKING_SAMPLES, Study

_WIDER = {"8-bit": "16-bit", "16-bit": "32-bit"}
_GROUPS = 12
# Errors are divided, so they are held between float32's own and that of a ruined result.
_LEAST_ERROR, _MOST_ERROR = 1e-7, 1e3


def _square(error: float) -> float:
    return min(max(error, _LEAST_ERROR), _MOST_ERROR) ** 2


def _losses(study: Study, layers: list[str], precision: str) -> dict[str, float]:
    """Each layer's own squared error. A typical one stands in where there is none."""
    errors = study.own_errors(layers, precision)
    known = [error for error in errors.values() if not math.isnan(error)]
    typical = statistics.median(known or [2.0 ** -int(precision.removesuffix("-bit"))])
    return {layer: _square(typical if math.isnan(e) else e) for layer, e in errors.items()}


def _groups(losses: Mapping[str, float]) -> Iterator[list[str]]:
    """Runs of layers that lose about as much, so that one that stands out is tried alone."""
    group: list[str] = []
    left, held, places = math.fsum(losses.values()), 0.0, _GROUPS
    for layer, loss in losses.items():
        if group and places > 1 and (len(losses) <= _GROUPS or held + loss > left / places):
            yield group
            group, left, held, places = [], left - held, 0.0, places - 1
        group.append(layer)
        held += loss
    if group:
        yield group


def _gains(study: Study, losses: Mapping[str, float]) -> dict[str, float]:
    """How much of each layer's squared error reaches the outputs."""
    gains: dict[str, float] = {}
    groups = list(_groups(losses))
    for number, group in enumerate(groups, 1):
        study.show(f"Weighing group {number} of {len(groups)}")
        trial = study.trial("32-bit", dict.fromkeys(group, study.precision))
        # The Euclidean norm is steadier than the largest difference.
        error = max(itertools.islice(study.errors(trial, order=2), RANKING_SAMPLES))
        gains |= dict.fromkeys(group, _square(error) / sum(losses[layer] for layer in group))
    return gains


def _steps(study: Study, layers: list[str]) -> list[tuple[str, str]]:
    """Every widening of a layer by one notch, from the most worthwhile."""
    notches = list(itertools.dropwhile(study.precision.__ne__, _WIDER))
    losses = {precision: _losses(study, layers, precision) for precision in notches}
    gains = _gains(study, losses[study.precision])
    # A table costs no operations, but memory.
    usual_work = max(statistics.median(study.flops[layer] for layer in layers), 1)
    steps = []
    for layer in layers:
        saved = left = 0.0
        for precision in reversed(notches):
            # A step is worth no less than the next, which has to wait for it.
            saved, left = max(saved, losses[precision][layer] - left), losses[precision][layer]
            worth = saved * gains[layer] / (study.flops[layer] or usual_work)
            steps.append((-worth, notches.index(precision), layer, _WIDER[precision]))
    return [step[2:] for step in sorted(steps)]


def widened(study: Study, max_error: float) -> Model:
    if not (isinstance(max_error, Real) and 0 <= max_error < math.inf):
        raise InputError(f"max_error must be a number that is not negative, not {max_error!r}")

    def is_close(model: Model) -> bool:
        return all(error <= max_error for error in study.errors(model))

    study.show(f"Trying every layer at {study.precision}")
    model = study.loaded(study.precision)
    if is_close(model):
        return model
    if (error := max(study.errors(study.exact))) > max_error:
        raise InputError(
            f"no precision can meet an error of {max_error:g}: "
            f"two runs in float32 differ by {error:.1e}"
        )
    layers = study.narrow_layers(model)
    del model
    steps = _steps(study, layers) if layers else []

    def is_enough(count: int) -> bool:
        own = dict(steps[:count])
        study.show(f"Trying {len(own)} of {len(layers)} layers wider")
        return is_close(study.trial(study.precision, own))

    # Errors need not fall at every step, but bisection ends on a count that it saw to be enough.
    count = bisect.bisect_left(range(len(steps)), True, lo=1, key=is_enough)
    if count >= len(steps):
        return study.loaded("32-bit")
    return study.loaded(study.precision, dict(steps[:count]))
