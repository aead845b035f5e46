"""What a narrow precision gains and loses."""

from dataclasses import dataclass
from typing import NamedTuple


class Layer(NamedTuple):
    """A node that computes below float32. `error` is its own, given exact inputs.

    That is NaN for a node inside a loop or a branch, which cannot be run alone.
    """

    node: str
    precision: str
    error: float


@dataclass(frozen=True)
class Report:
    """An error is max|a − b| / max(max|b|, 0.01), where b is float32's, on the worst sample."""

    errors: dict[str, float]  # by output
    cosines: dict[str, float]
    # On the first sample. `noise` is the least gain that counts, as a share.
    seconds: float
    float32_seconds: float
    noise: float
    layers: list[Layer]  # from the one that loses most

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0)

    @property
    def speedup(self) -> float:
        return self.float32_seconds / self.seconds
