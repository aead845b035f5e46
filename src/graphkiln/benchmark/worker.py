"""One engine in a process of its own. Reads pickled requests on stdin and replies on stdout.

It runs as a script, outside the package, so that importing Graphkiln is timed like any other
engine and adds nothing to a peer's memory. Other builds' interpreters run this same file, so it
uses only Graphkiln's released interface.
"""

import os
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy  # noqa: F401  (already imported when the clock starts)

Feeds = dict[str, Any]
# The call to time, and what turns its result into a list in the graph's order.
Engine = tuple[Callable[[Feeds], Any], Callable[[Any], list[Any]]]


def _graphkiln(path: str, threads: int, **options: Any) -> Engine:
    import graphkiln

    return graphkiln.load(path, threads=threads, **options).run, lambda r: list(r.values())


def _onnxruntime(path: str, threads: int, optimize: bool = True) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds), list


def _openvino(path: str, threads: int) -> Engine:
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # Otherwise it may take fewer threads than the others.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    return openvino.Core().compile_model(path, "CPU", settings), lambda r: list(r.to_tuple())


ENGINES: dict[str, Callable[..., Engine]] = {
    "graphkiln": _graphkiln,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}


class Server:
    """Each method is a request."""

    def preload(self, engine: str) -> None:
        """Brings the engine's own files into the page cache."""
        for folder in __import__(engine).__path__:
            for library in Path(folder).rglob("*.so*"):
                library.read_bytes()

    def start(
        self, engine: str, feeds: Feeds, options: dict[str, Any], wants_outputs: bool
    ) -> tuple[float, list[Any]]:
        """Returns the time from import to the first result, and that result if it is wanted."""
        began = time.perf_counter()
        self.run, to_list = ENGINES[engine](**options)
        self.feeds = feeds
        result = self.run(feeds)
        return time.perf_counter() - began, to_list(result) if wants_outputs else []

    def turn(self, seconds: float, warms_up: bool) -> float:
        """Runs for `seconds`, and at least once. Returns the median time of a call."""
        run, feeds, clock = self.run, self.feeds, time.perf_counter
        if warms_up:
            run(feeds)
        times: list[float] = []
        deadline = clock() + seconds
        while not times or clock() < deadline:
            began = clock()
            run(feeds)
            times.append(clock() - began)
        times.sort()
        return (times[len(times) // 2] + times[(len(times) - 1) // 2]) / 2

    def save(self, path: str) -> None:
        self.run.__self__.save(path)  # type: ignore[attr-defined]

    def arena(self) -> tuple[int, int]:
        """Graphkiln's arena and its lower bound, in bytes."""
        plan = self.run.__self__.memory_plan(self.feeds)  # type: ignore[attr-defined]
        return plan.arena, plan.lower_bound

    def peak_bytes(self) -> int:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def serve(server: object) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    sys.dont_write_bytecode = False  # Or an editable install would compile itself at each start.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever an engine prints must not mix with the replies.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = None, getattr(server, request)(*arguments)
        except Exception as error:
            reply = f"{type(error).__name__}: {error}", None  # type: ignore[assignment]
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    serve(Server())
