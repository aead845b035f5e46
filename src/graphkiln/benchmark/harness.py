"""Compares engines on one model: a process each, checked first, then timed in turns."""

import contextlib
import functools
import importlib.util
import math
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphkiln.benchmark import accuracy, worker
from graphkiln.errors import Error, UnsupportedError

PEERS = tuple(engine for engine in worker.ENGINES if engine != "graphkiln")


@dataclass(frozen=True)
class Method:
    threads: int
    rounds: int = 5
    turn_seconds: float = 0.4
    # Long enough for the previous engine's threads to stop spinning.
    pause_seconds: float = 0.2
    tolerance: float = 2e-4
    # Replaces the tolerance, for quantized models.
    min_cosine: float | None = None
    # Further arguments of graphkiln.load.
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Result:
    engine: str
    failure: str | None = None
    right: bool = False
    error: float = math.nan
    cosine: float | None = None
    first_seconds: float = math.nan
    compiled_first_seconds: float = math.nan  # ours, from a .kiln file
    peak_bytes: int = 0
    # Graphkiln's alone.
    arena_bytes: int = 0
    lower_bound_bytes: int = 0
    # The median call of each round, their median, and their range as a share of it.
    rounds: list[float] = field(default_factory=list)
    seconds: float = math.nan
    spread: float = math.nan


@dataclass(frozen=True)
class Comparison:
    threads: int
    reference: str
    results: list[Result]

    @property
    def ours(self) -> Result:
        return self.results[0]

    @property
    def ratio(self) -> float | None:
        """Our speed over the faster peer's. A wrong result of ours has none; a peer's counts."""
        peers = [result.seconds for result in self.results[1:] if not result.failure]
        return min(peers) / self.ours.seconds if peers and self.ours.right else None

    def start_ratio(self, seconds: float) -> float | None:
        """The faster peer's time to its first result, over `seconds`."""
        peers = [result.first_seconds for result in self.results[1:] if not result.failure]
        return min(peers) / seconds if peers and self.ours.right else None


class _EngineError(Error):
    """An engine refused the model, failed on it, or died."""


@contextlib.contextmanager
def _process() -> Iterator[Callable[..., Any]]:
    """Starts a worker, and yields a function that sends it a request and returns the reply."""
    child = subprocess.Popen(
        [sys.executable, "-P", worker.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        process_group=0,  # Ctrl-C is ours to handle.
    )

    def ask(request: str, *arguments: Any) -> Any:
        assert child.stdin and child.stdout
        try:
            pickle.dump((request, arguments), child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()
            failure, reply = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise _EngineError(f"its process ended with status {child.wait()}") from None
        if failure:
            raise _EngineError(" ".join(failure.split()))
        return reply

    try:
        yield ask
    finally:
        child.kill()
        child.communicate()


@functools.cache
def _preload(engine: str) -> None:
    if importlib.util.find_spec(engine) is None:
        raise UnsupportedError(f"{engine} is not installed; add it with: pip install {engine}")
    with _process() as ask:
        ask("preload", engine)


def _reference(feeds: worker.Feeds, options: dict[str, Any]) -> tuple[str, list[Any]]:
    """Outputs with the optimizer off: ONNX Runtime's, or ours where it is absent or refuses."""

    def run(engine: str) -> tuple[str, list[Any]]:
        with _process() as ask:
            _, outputs = ask("start", engine, feeds, options | {"optimize": False})
        return f"{engine} with its optimizer off", outputs

    try:
        return run("onnxruntime")
    except _EngineError:
        try:
            return run("graphkiln")
        except _EngineError as error:
            raise Error(f"the model does not run on these inputs: {error}") from None


def _check(result: Result, outputs: list[Any], expected: list[Any], method: Method) -> None:
    result.error = accuracy.error(outputs, expected)
    if method.min_cosine is None:
        result.right = result.error <= method.tolerance
    else:
        result.cosine = accuracy.cosine(outputs, expected)
        result.right = result.cosine >= method.min_cosine


def _start_compiled(
    feeds: worker.Feeds, options: dict[str, Any], pause: float
) -> tuple[float, list[Any]]:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.kiln"))
        with _process() as ask:
            ask("compile", options, path)
        time.sleep(pause)
        with _process() as ask:
            seconds, outputs = ask("start", "graphkiln", feeds, options | {"path": path})
    return seconds, outputs


@contextlib.contextmanager
def _recording_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except _EngineError as error:
        result.failure, result.right = str(error), False


def compare(
    model: Path,
    feeds: worker.Feeds,
    peers: Sequence[str],
    method: Method,
    show: Callable[[str], None] = lambda _: None,
) -> Comparison:
    """Measures Graphkiln and `peers`. An engine's failure is recorded, and the others go on."""
    results = [Result(engine) for engine in ("graphkiln", *peers)]
    for result in results:
        _preload(result.engine)
    common = {"path": str(model), "threads": method.threads}
    show("Computing the reference")  # This also brings the model into the page cache.
    reference, expected = _reference(feeds, common)
    with contextlib.ExitStack() as processes:
        ask = {}
        for result in results:
            show(f"Loading with {result.engine}")
            time.sleep(method.pause_seconds)
            ask[result.engine] = processes.enter_context(_process())
            options = common | method.options if result.engine == "graphkiln" else common
            with _recording_failure(result):
                result.first_seconds, outputs = ask[result.engine](
                    "start", result.engine, feeds, options
                )
                _check(result, outputs, expected, method)
        if (ours := results[0]).right:
            show("Loading a .kiln file")
            with _recording_failure(ours):
                ours.compiled_first_seconds, outputs = _start_compiled(
                    feeds, common | method.options, method.pause_seconds
                )
                _check(ours, outputs, expected, method)
        for number in range(method.rounds):
            for result in (result for result in results if not result.failure):
                show(f"Round {number + 1} of {method.rounds}: {result.engine}")
                time.sleep(method.pause_seconds)
                with _recording_failure(result):
                    result.rounds.append(ask[result.engine]("turn", method.turn_seconds))
                    result.peak_bytes = ask[result.engine]("peak_bytes")
                    result.seconds = statistics.median(result.rounds)
                    result.spread = (max(result.rounds) - min(result.rounds)) / result.seconds
        ours = results[0]
        if not ours.failure:
            with _recording_failure(ours):
                ours.arena_bytes, ours.lower_bound_bytes = ask[ours.engine]("arena")
    return Comparison(method.threads, reference, results)
