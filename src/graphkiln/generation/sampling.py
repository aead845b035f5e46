"""Chooses the next token from its logits."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.errors import InputError, ModelError

# As in transformers.
_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
_BLOCK = 512
# Each setting's type and range, and those in words.
_RANGES: dict[str, tuple[type, float, float, str]] = {
    "max_tokens": (Integral, 1, math.inf, "a whole number from 1 up"),
    "temperature": (Real, 0, 1e30, "a finite number from 0 up"),
    "top_k": (Integral, 0, math.inf, "a whole number from 0 up"),
    "top_p": (Real, 0, 1, "a number from 0 to 1"),
    "seed": (Integral, 0, math.inf, "a whole number from 0 up"),
}


def check_settings(**settings: Any) -> None:
    for name, value in settings.items():
        kind, least, most, words = _RANGES[name]
        if value is not None and not (isinstance(value, kind) and least <= value <= most):  # type: ignore[operator]
            raise InputError(f"{name} must be {words}, not {value!r}")


class Sampler:
    """Applies the temperature, then top-k, then top-p. A temperature of 0 is greedy."""

    def __init__(self, given: Mapping[str, Any], advised: Mapping[str, Any], seed: int | None):
        """`given` are the user's settings or None, and `advised` those in the model's files."""
        chosen = {name: value for name, value in given.items() if value is not None}
        settings = {name: advised.get(name, value) for name, value in _DEFAULTS.items()} | chosen
        settings["top_k"] = max(settings["top_k"], 0)  # Some files turn it off with -1.
        if not chosen and not advised.get("do_sample"):
            settings = _DEFAULTS | {"temperature": 0}
        try:
            check_settings(**settings)
        except InputError as error:
            raise ModelError(f"in the model's generation settings, {error}") from None
        self._temperature = float(settings["temperature"])
        self._top_k, self._top_p = int(settings["top_k"]), float(settings["top_p"])
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(logits[best]):
            raise ModelError(
                f"the model gives a logit of {logits[best]}, so no token can be chosen"
            )
        if self._temperature < np.finfo(np.float32).tiny:
            return best
        tokens, top = None, logits[best]
        if 0 < self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - top) / np.float32(self._temperature))
        if self._top_p < 1:
            weights *= weights >= _least_in_nucleus(weights, self._top_p)
        place = _quantile(weights, self._random.random())
        return int(place if tokens is None else tokens[place])


def _least_in_nucleus(weights: NDArray[np.float32], share: float) -> float:
    """The smallest of the fewest weights that make up `share` of all. The largest is 1."""
    total = float(weights.sum())
    # All the weights below this come to less than may be left out, so they need no sorting.
    floor = min((1 - share) * total / len(weights), 1)
    falling = np.sort(weights.compress(weights >= floor))[::-1]
    return float(falling[_quantile(falling, share * total / float(falling.sum()))])


def _quantile(weights: NDArray[np.float32], share: float) -> int:
    """Where the running sum passes `share` of all. It finds the block first, as sums vectorize."""
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    block, share = _passing(blocks, share)
    return block * _BLOCK + _passing(weights[block * _BLOCK :][:_BLOCK], share)[0]


def _passing(weights: NDArray[np.float32], share: float) -> tuple[int, float]:
    """The same place, whose weight is never zero, and how far into that weight the sum passes."""
    sums = weights.cumsum(dtype=np.float64)
    target = min(share, 1 - 1e-12) * sums[-1]
    place = int(sums.searchsorted(target, "right"))
    return place, max(1 - (sums[place] - target) / weights[place], 0)
