"""Tokens in and logits out, over a session that holds the key/value cache."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln._base.names import quoted, several
from graphkiln.errors import Error, ModelError, UnsupportedError
from graphkiln.loading import load
from graphkiln.rewriting import Graph, Pass

# A prompt is read in pieces of this many tokens, which bounds a run's memory. Smaller are slower.
PIECE = 2048

# What decoders take besides their cache, from the new tokens and the number of earlier ones.
_FEEDS: dict[str, Callable[[Sequence[int], int], Any]] = {
    "input_ids": lambda new, seen: new,
    "attention_mask": lambda new, seen: np.ones(seen + len(new), np.int64),
    "position_ids": lambda new, seen: np.arange(seen, seen + len(new)),
    "cache_position": lambda new, seen: np.arange(seen, seen + len(new)),
    "use_cache_branch": lambda new, seen: seen > 0,
    "num_logits_to_keep": lambda new, seen: 1,
    "logits_to_keep": lambda new, seen: 1,
}


def last_logits(graph: Graph) -> None:
    """Keeps only the last position's logits. The optimizer then spares the others' work."""
    names = [name for name, *_ in graph.signature()[1]]
    outputs = dict(zip(names, graph.outputs, strict=True))
    logits = outputs.get("logits")
    if logits is not None and (logits.shape is None or len(logits.shape) == 3):
        start, end, axis = np.array([[-1], [np.iinfo(np.int64).max], [-2]])
        graph.set_outputs(outputs | {"logits": graph.add("Slice", logits, start, end, axis)})


def _switching_lengths(graph: Graph) -> list[int]:
    """Beyond such a length a model takes other rotary tables (LongRoPE), for earlier tokens too."""
    tests = (node.inputs[0].producer for node in graph.nodes if node.type == "If")
    bounds = (test.inputs[1].constant for test in tests if test and test.type == "Greater")
    return [b.item() for b in bounds if b is not None and b.size == 1 and b.dtype.kind == "i"]


class Decoder:
    """A causal language model, and the one sequence of tokens that it has read."""

    def __init__(self, path: Path, passes: Sequence[Pass] = (), **options: Any) -> None:
        switches: set[int] = set()

        def note_switches(graph: Graph) -> None:
            switches.update(length for length in _switching_lengths(graph) if length > 1)

        own = [last_logits, note_switches] if options.get("optimize", True) else []
        self.model = load(path, passes=[*several(passes), *own], **options)
        if not own:
            note_switches(self.model._compiler.imported())
        self._switches = switches
        inputs = self.model.inputs
        if "input_ids" not in inputs or "logits" not in self.model.outputs:
            raise ModelError(
                f'{quoted(path)} is not a language model that takes "input_ids" and gives "logits"'
            )
        self._fed = {name: spec for name, spec in inputs.items() if name in _FEEDS}
        has_cache = any("past" in name for name in inputs)
        for name, spec in inputs.items():
            if name not in _FEEDS and "past" not in name and not spec.optional:
                raise UnsupportedError(
                    f"{quoted(path)} needs the input {quoted(name)}, and generating text feeds "
                    "only a decoder's tokens, mask, positions and cache"
                )
        self._session = self.model.session() if has_cache else self.model.session({})
        # How many tokens a run may add to earlier ones. The branch of a merged export that reads
        # the cache may have been traced for just one.
        self._step = 0 if not has_cache else 1 if "use_cache_branch" in inputs else None
        self._piece = 1 if (inputs["input_ids"].shape or ())[-1:] == (1,) else PIECE
        self.tokens: list[int] = []
        # False after a run that failed or was interrupted, which may have advanced the cache.
        self._is_in_step = True

    def reset(self) -> None:
        self.tokens, self._is_in_step = [], False
        self._session.reset()
        self._is_in_step = True

    def rewind(self, tokens: Sequence[int]) -> int:
        """Keeps what it can of the start of `tokens`, short of the last. Returns how many."""
        pairs = zip(self.tokens, tokens[:-1], strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), None)
        length = min(len(self.tokens), len(tokens) - 1) if shared is None else shared
        is_stale = any(length <= switch < len(self.tokens) for switch in self._switches)
        if length == 0 or is_stale or not self._can_grow(length, len(tokens)):
            self.reset()
        elif length < len(self.tokens) or not self._is_in_step:
            self._is_in_step = False
            del self.tokens[length:]
            try:
                self._session.truncate(length)
            except Error:  # Recurrent state, or a sliding window that has moved on.
                self.reset()
            self._is_in_step = True
        return len(self.tokens)

    def read(self, new: Sequence[int]) -> NDArray[np.float32]:
        """Reads more tokens, and returns the logits of the one to follow."""
        total = len(self.tokens) + len(new)
        if not self._can_grow(len(self.tokens), total):
            new = [*self.tokens, *new]
            self.reset()
        # The first piece must take the same branches as the last.
        passed = [switch + 1 for switch in self._switches if len(self.tokens) <= switch < total]
        first = max([self._piece, *passed]) if self._step is None else len(new)
        logits = self._run(new[:first])
        for start in range(first, len(new), self._piece):
            logits = self._run(new[start : start + self._piece])
        if logits.ndim == 0 or logits.size == 0:
            raise ModelError(f"the model gives logits of shape {logits.shape}")
        return np.asarray(logits.reshape(-1, logits.shape[-1])[-1], np.float32)

    def _can_grow(self, length: int, total: int) -> bool:
        """Whether a cache of `length` tokens serves a sequence of `total`."""
        if self._step is not None and total - length > self._step:
            return False
        return not any(length <= switch < total for switch in self._switches)

    def _run(self, new: Sequence[int]) -> NDArray[Any]:
        feeds = {}
        for name, spec in self._fed.items():
            value = np.asarray(_FEEDS[name](new, len(self.tokens)), spec.dtype)
            rank = 2 if spec.shape is None and value.ndim else len(spec.shape or ())
            feeds[name] = value = value.reshape((1,) * (rank - value.ndim) + value.shape)
            if name == "position_ids" and rank == 3 and spec.shape and spec.shape[0] in (3, 4):
                feeds[name] = value.repeat(int(spec.shape[0]), 0)  # Text moves along all its axes.
        self._is_in_step = False
        logits: NDArray[Any] = self._session.run(feeds)["logits"]
        self.tokens.extend(new)
        self._is_in_step = True
        return logits
