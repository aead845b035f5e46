"""Ratios of paired measurements, with 95% confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class Ratio(NamedTuple):
    """The bounds are NaN where there were too few measurements to give any."""

    value: float
    low: float = math.nan
    high: float = math.nan

    @property
    def interval(self) -> str:
        return "" if math.isnan(self.low) else f"{self.low:.3f}–{self.high:.3f}"

    def __str__(self) -> str:
        return f"{self.value:.3f}×" + (f" ({self.interval})" if self.interval else "")


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """The median of the ratios pair by pair, in which the machine's drift cancels.

    The interval is the sign test's, which assumes no distribution and needs six pairs.
    """
    logs = sorted(math.log(a / b) for a, b in zip(numerators, denominators, strict=True))
    count, median = len(logs), math.exp(statistics.median(logs))
    tails = accumulate(math.comb(count, k) for k in range(count))
    rank = next((k for k, tail in enumerate(tails) if 40 * tail > 2**count), 0)
    if rank == 0:
        return Ratio(median)
    return Ratio(median, math.exp(logs[rank - 1]), math.exp(logs[-rank]))


def geometric_mean(ratios: Sequence[Ratio]) -> Ratio:
    """The ratios' errors are independent, so their logarithms add in quadrature."""
    mean = statistics.geometric_mean(ratio.value for ratio in ratios)
    below = math.hypot(*(math.log(ratio.value / ratio.low) for ratio in ratios)) / len(ratios)
    above = math.hypot(*(math.log(ratio.high / ratio.value) for ratio in ratios)) / len(ratios)
    return Ratio(mean, mean / math.exp(below), mean * math.exp(above))
