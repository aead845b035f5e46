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
            kept = _nucleus(weights, self._top_p)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        sums = weights.cumsum(dtype=np.float64)
        place = sums.searchsorted(self._random.random() * sums[-1], "right")
        return int(place if tokens is None else tokens[place])


def _nucleus(weights: NDArray[np.float32], share: float) -> NDArray[np.intp]:
    """The places of the fewest weights that make up `share` of all, and of any that tie."""
    total = float(weights.sum())
    # All the weights below this come to less than may be left out, so they need no sorting.
    floor = min((1 - share) * total / len(weights), 1)
    places = np.flatnonzero(weights >= floor)
    candidates = weights[places]
    falling = np.sort(candidates)[::-1]
    last = falling.cumsum(dtype=np.float64)[:-1].searchsorted(share * total)
    return places.compress(candidates >= falling[last])
