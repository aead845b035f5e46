"""Compares the speed of two models on a machine that is never quite quiet."""

import math
import statistics
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from graphkiln.model import Model

_LEAST_PAIRS, _MOST_PAIRS = 5, 200
_LEAST_GAIN = 0.01
_STANDARD_ERRORS = 3
# The standard error of a median, in median absolute deviations over the root of the count.
_MEDIAN_ERROR = 1.86


class Race(NamedTuple):
    """The medians of runs made in pairs. `noise` is the least gain that counts, as a share."""

    before: float
    after: float
    noise: float

    @property
    def is_won(self) -> bool:
        return self.before > self.after * (1 + self.noise)


def judge(pairs: list[tuple[float, float]]) -> Race:
    logs = [math.log(before / after) for before, after in pairs]
    gain = statistics.median(logs)
    error = _MEDIAN_ERROR * statistics.median(abs(x - gain) for x in logs) / math.sqrt(len(logs))
    before = statistics.median(before for before, _ in pairs)
    return Race(before, before / math.exp(gain), max(_STANDARD_ERRORS * error, _LEAST_GAIN))


def seconds(model: Model, feeds: Mapping[str, Any]) -> float:
    start = time.perf_counter()
    model.run(feeds)
    return time.perf_counter() - start


def race(holder: Model, challenger: Model, feeds: Mapping[str, Any], patience: float) -> Race:
    """Runs two warm models in turns, until one is far ahead or `patience` seconds have passed."""
    deadline = time.monotonic() + patience
    pairs: list[tuple[float, float]] = []
    while True:
        turn = 1 if len(pairs) % 2 else -1
        before, after = [seconds(model, feeds) for model in (holder, challenger)[::turn]][::turn]
        pairs.append((before, after))
        if len(pairs) >= _LEAST_PAIRS:
            result = judge(pairs)
            is_clear = abs(math.log(result.before / result.after)) > 3 * result.noise
            if is_clear or len(pairs) == _MOST_PAIRS or time.monotonic() > deadline:
                return result
