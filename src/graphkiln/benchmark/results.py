"""What was measured of each engine on one model, and how they compare."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from graphkiln.benchmark.ratios import Ratio, geometric_mean, median_ratio

# A call has a sample for each round, and the others one for each start.
MEASURES = {
    "seconds": "a call",
    "first_seconds": "first result",
    "compiled_first_seconds": "first result from .kiln",
    "peak_bytes": "peak memory",
    "compiled_peak_bytes": "peak memory from .kiln",
}
FASTER_PEER = "the faster peer"


def is_build(engine: str) -> bool:
    """Whether this is Graphkiln: our own build, or another that its interpreter's path names."""
    return engine == "graphkiln" or "/" in engine


@dataclass
class Result:
    engine: str
    samples: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    failure: str | None = None
    right: bool = False
    error: float = math.nan
    cosine: float | None = None
    # Our own build's alone.
    arena_bytes: int = 0
    lower_bound_bytes: int = 0

    def median(self, measure: str = "seconds") -> float:
        return statistics.median(self.samples.get(measure) or [math.nan])

    @property
    def spread(self) -> float:
        """The range of the rounds, as a share of their median."""
        rounds = self.samples.get("seconds") or [math.nan]
        return (max(rounds) - min(rounds)) / self.median()


@dataclass(frozen=True)
class Comparison:
    threads: int
    reference: str
    results: list[Result]

    @property
    def ours(self) -> Result:
        return self.results[0]

    def ratio(self, rival: str = FASTER_PEER, measure: str = "seconds") -> Ratio | None:
        """The rival's figure over ours. A wrong result of ours has none; a rival's counts."""
        # A peer has only the .onnx file to start from.
        theirs = measure if is_build(rival) else measure.removeprefix("compiled_")
        rivals = [
            result
            for result in self.results[1:]
            if result.engine == rival or (rival == FASTER_PEER and not is_build(result.engine))
            if not result.failure and result.samples.get(theirs)
        ]
        if not (
            rivals and self.ours.right and not self.ours.failure and self.ours.samples.get(measure)
        ):
            return None
        # Chosen once: the better of each round would be faster than any engine is.
        best = min(rivals, key=lambda result: result.median(theirs))
        return median_ratio(best.samples[theirs], self.ours.samples[measure])


def mean_ratio(
    comparisons: Iterable[Comparison], rival: str = FASTER_PEER, measure: str = "seconds"
) -> Ratio | None:
    """The geometric mean over the models, if each has a ratio."""
    ratios = [comparison.ratio(rival, measure) for comparison in comparisons]
    return None if None in ratios else geometric_mean([ratio for ratio in ratios if ratio])
