"""Compares engines on one model: a process each, checked first, then timed in turns."""

import contextlib
import functools
import importlib.util
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphkiln.benchmark import accuracy, worker
from graphkiln.benchmark.process import EngineError, Process
from graphkiln.benchmark.results import Comparison, Result, is_build
from graphkiln.errors import Error, UnsupportedError

PEERS = tuple(engine for engine in worker.ENGINES if engine != "graphkiln")

# A longer call than this hardly notices that another engine has had the caches.
_SHORT_CALL_SECONDS = 0.1


@dataclass(frozen=True)
class Method:
    threads: int
    # The rounds are shared among several starts, since a process can be lucky in its memory.
    starts: int = 4
    fewest_rounds: int = 12
    most_rounds: int = 48
    # For each engine. It decides the number of rounds, within those bounds.
    budget_seconds: float = 5
    turn_seconds: float = 0.02
    tolerance: float = accuracy.TOLERANCE
    # Replaces the tolerance, for quantized models.
    min_cosine: float | None = None
    # Further arguments of graphkiln.load.
    options: dict[str, Any] = field(default_factory=dict)


def check(result: Result, outputs: list[Any], expected: list[Any], method: Method) -> None:
    result.error = accuracy.error(outputs, expected)
    if method.min_cosine is None:
        result.right = result.error <= method.tolerance
    else:
        result.cosine = accuracy.cosine(outputs, expected)
        result.right = result.cosine >= method.min_cosine


def working(results: Iterable[Result]) -> list[Result]:
    return [result for result in results if not result.failure]


@contextlib.contextmanager
def recording_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        result.failure, result.right = str(error), False


@functools.cache
def _preload(engine: str) -> None:
    if not is_build(engine) and importlib.util.find_spec(engine) is None:
        raise UnsupportedError(f"{engine} is not installed; add it with: pip install {engine}")
    try:
        with Process(engine) as process:
            process.ask("preload", process.engine)
    except (EngineError, OSError) as error:
        raise UnsupportedError(f"{engine} cannot be measured: {error}") from None


def reference(feeds: worker.Feeds, options: dict[str, Any]) -> tuple[str, list[Any]]:
    """Outputs with the optimizer off: ONNX Runtime's, or ours where it is absent or refuses."""

    def run(engine: str) -> tuple[str, list[Any]]:
        with Process(engine) as process:
            _, outputs = process.ask("start", engine, feeds, options | {"optimize": False}, True)
        return f"{engine} with its optimizer off", outputs

    try:
        return run("onnxruntime")
    except EngineError:
        try:
            return run("graphkiln")
        except EngineError as error:
            raise Error(f"the model does not run on these inputs: {error}") from None


class _Trial:
    """The steps of one comparison, which fill in `results`."""

    def __init__(
        self,
        model: Path,
        feeds: worker.Feeds,
        results: list[Result],
        method: Method,
        show: Callable[[str], None],
    ) -> None:
        self.feeds, self.results, self.method, self.show = feeds, results, method, show
        self.options = {"path": str(model), "threads": method.threads}
        show("Computing the reference")  # This also brings the model into the page cache.
        self.reference, self.expected = reference(feeds, self.options)

    def starters(self, start: int) -> list[Result]:
        # Whoever starts first gets the pages that the last processes have just freed.
        return working(self.results[:: -1 if start % 2 else 1])

    def start(self, result: Result, process: Process, is_checked: bool, **options: Any) -> float:
        options = self.options | (self.method.options if is_build(result.engine) else {}) | options
        seconds, outputs = process.ask("start", process.engine, self.feeds, options, is_checked)
        if is_checked:
            check(result, outputs, self.expected, self.method)
        return float(seconds)

    def take_turns(self, processes: dict[str, Process], start: int) -> None:
        """Runs this start's share of the rounds."""
        method = self.method
        fewest, most = (
            len(range(start, rounds, method.starts))
            for rounds in (method.fewest_rounds, method.most_rounds)
        )
        budget = method.budget_seconds / method.starts * len(working(self.results))
        deadline, shortest = time.monotonic() + budget, math.inf
        for result in working(self.results):  # Not counted: a second call may still be planning.
            with recording_failure(result):
                shortest = min(shortest, processes[result.engine].ask("turn", 0, False))
        turn = ("turn", method.turn_seconds, shortest < _SHORT_CALL_SECONDS)
        for number in range(most):
            if number >= fewest and time.monotonic() > deadline:
                break
            for result in working(self.results):
                rounds = result.samples["seconds"]
                self.show(f"Round {len(rounds) + 1}: {result.engine}")
                with recording_failure(result):
                    rounds.append(processes[result.engine].ask(*turn))

    def run(self, start: int, compiled: dict[str, str]) -> None:
        """Starts and times each engine. After the last start, the builds save to `compiled`."""
        with contextlib.ExitStack() as stack:
            processes = {}
            for result in self.starters(start):
                self.show(f"Loading with {result.engine}")
                process = processes[result.engine] = stack.enter_context(Process(result.engine))
                with recording_failure(result):
                    result.samples["first_seconds"].append(self.start(result, process, start == 0))
            self.take_turns(processes, start)
            for result in working(self.results):
                ask = processes[result.engine].ask
                with recording_failure(result):
                    result.samples["peak_bytes"].append(ask("peak_bytes"))
                    if start == 0 and result.engine == "graphkiln":
                        result.arena_bytes, result.lower_bound_bytes = ask("arena")
                    if start == self.method.starts - 1 and result.engine in compiled:
                        ask("save", compiled[result.engine])

    def run_compiled(self, start: int, compiled: dict[str, str]) -> None:
        for result in self.starters(start):
            if result.engine in compiled:
                self.show(f"Loading a .kiln file with {result.engine}")
                with recording_failure(result), Process(result.engine) as process:
                    is_checked = start == 0 and result.right
                    seconds = self.start(result, process, is_checked, path=compiled[result.engine])
                    result.samples["compiled_first_seconds"].append(seconds)
                    result.samples["compiled_peak_bytes"].append(process.ask("peak_bytes"))


def compare(
    model: Path,
    feeds: worker.Feeds,
    rivals: Sequence[str],
    method: Method,
    show: Callable[[str], None] = lambda _: None,
) -> Comparison:
    """Measures Graphkiln and `rivals`: peers by name, and other builds by their interpreters.

    An engine's failure is recorded, and the others go on.
    """
    engines = ("graphkiln", *rivals)
    for engine in engines:
        _preload(engine)
    trial = _Trial(model, feeds, [Result(engine) for engine in engines], method, show)
    with tempfile.TemporaryDirectory() as folder:
        compiled = {e: f"{folder}/{i}.kiln" for i, e in enumerate(engines) if is_build(e)}
        for step in (trial.run, trial.run_compiled):
            for start in range(method.starts):
                step(start, compiled)
    return Comparison(method.threads, trial.reference, trial.results)
