"""Where a run's time goes, and how near each step comes to the machine's limit."""

import collections
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from graphkiln import Model, _core
from graphkiln.loading import from_graph
from graphkiln.reports import labels

# Rows, depth and columns of the products that measure the peak. The last one's weights are 256 MiB,
# so that they come from memory. The first is short enough to run undisturbed on a busy machine.
_CACHED_PRODUCTS = ((192, 512, 768), (768, 512, 768), (1536, 768, 1536))
_STREAMED_PRODUCT = (1, 4096, 16384)
_PEAK_RUNS = 12
# A step that passes the memory's rate by more than noise finds its operands in a cache.
_CACHED_RATE = 1.2


class Step(NamedTuple):
    node: str
    kernel: str
    seconds: float
    flops: int
    bytes: int
    calls: int = 1


class Peak(NamedTuple):
    gflops: float
    gbytes: float


def steps_of(model: Model, feeds: Mapping[str, Any]) -> list[Step]:
    """Runs once."""
    return [Step(*row[:5]) for row in model._core.profile(model._executable.ordered(feeds))]


def flops(model: Model, feeds: Mapping[str, Any]) -> int:
    """The operations of one run. Only the CPU's tuned kernels count theirs."""
    if model._device != "cpu" or not model._compiler.options.optimize:
        model = Model(model._compiler.with_options(optimize=True))
    return sum(step.flops for step in steps_of(model, feeds))


def grouped(steps: Iterable[Step], key: Callable[[Step], tuple[str, str]]) -> list[Step]:
    """Sums the steps that `key` gives the same node and kernel."""
    groups = collections.defaultdict(list)
    for step in steps:
        groups[key(step)].append(step[2:])
    return [Step(*names, *map(sum, zip(*rows, strict=True))) for names, rows in groups.items()]


def _best_product(
    rows: int, depth: int, columns: int, device: str, threads: int, precision: str | None
) -> Step:
    graph = _core.Graph()
    x = graph.add_input("x", np.dtype(np.float32), (rows, depth))
    # A third has no 16-bit form, to which the engine could shrink the weights.
    weights = np.full((depth, columns), 1 / 3, np.float32)
    graph.set_outputs({"y": graph.add("MatMul", x, weights)})
    model = from_graph(graph, device, threads, precision=precision)
    feeds = {"x": np.ones((rows, depth), np.float32)}
    runs = (steps_of(model, feeds) for _ in range(_PEAK_RUNS))
    seconds = min(max(step.seconds for step in steps) for steps in runs)
    return Step("", "", seconds, 2 * rows * depth * columns, weights.nbytes)


def measure_peak(device: str, threads: int, precision: str | None = None) -> Peak:
    """The best rates that the engine's own float32 matrix products reach here and now."""
    cached = (_best_product(*sizes, device, threads, precision) for sizes in _CACHED_PRODUCTS)
    streamed = _best_product(*_STREAMED_PRODUCT, device, threads, precision)
    gflops = max(step.flops / step.seconds for step in cached) / 1e9
    return Peak(gflops, streamed.bytes / streamed.seconds / 1e9)


def _row(step: Step, total: float, peak: Peak) -> dict[str, Any]:
    gflops, gbytes = (n / step.seconds / 1e9 if step.seconds > 0 else 0 for n in step[3:5])
    compute, memory = gflops / peak.gflops, gbytes / peak.gbytes
    in_cache = memory > max(_CACHED_RATE, compute)
    return step._asdict() | {
        "share": step.seconds / total if total else 0,
        "gflops": gflops,
        "gbytes": gbytes,
        "of_peak": None if in_cache else max(compute, memory),
    }


def profile(model: Model, feeds: Mapping[str, Any], runs: int) -> tuple[dict[str, Any], list[Step]]:
    """A report of each node's median time after a warm-up, and the steps of the median run."""
    steps_of(model, feeds)
    all_steps = [steps_of(model, feeds) for _ in range(runs)]
    times = collections.defaultdict(list)
    for steps in all_steps:
        for step in grouped(steps, lambda step: step[:2]):
            times[step[:2]].append(step.seconds)
    typical = sorted(all_steps, key=lambda steps: sum(step.seconds for step in steps))[runs // 2]
    nodes = [
        step._replace(seconds=statistics.median(times[step[:2]]))
        for step in grouped(typical, lambda step: step[:2])
    ]
    computed = labels.by_origin(model._core.graph())

    def kernel_of(step: Step) -> tuple[str, str]:
        # Every operator has a portable kernel of its own.
        detail = computed.get(step.node, "") if step.kernel == "portable" else ""
        return "", f"{step.kernel} {detail}".strip()

    kernels = sorted(grouped(nodes, kernel_of), key=lambda step: -step.seconds)
    total, threads = sum(step.seconds for step in nodes), model._core.threads()
    # A device may have no float32 product but the one in TF32.
    precision = model._compiler.options.precision if model._opened else None
    peak = measure_peak(model._device, threads, precision)
    report = {
        "seconds": total,
        "flops": sum(step.flops for step in nodes),
        "bytes": sum(step.bytes for step in nodes),
        "threads": threads,
        "peak": peak._asdict(),
        "kernels": [_row(step, total, peak) for step in kernels],
        "nodes": [_row(s, total, peak) | {"computes": computed.get(s.node, "")} for s in nodes],
    }
    return report, typical


def trace(steps: Iterable[Step]) -> dict[str, Any]:
    """The steps end to end, in the JSON trace format that Perfetto opens."""
    events, now = [], 0.0
    for step in steps:
        duration = max(step.seconds, 0) * 1e6
        place = {"ph": "X", "pid": 1, "tid": 1, "ts": now, "dur": duration}
        details = {"kernel": step.kernel, "flops": step.flops, "bytes": step.bytes}
        events.append({"name": step.node, "cat": step.kernel, "args": details} | place)
        now += duration
    return {"traceEvents": events, "displayTimeUnit": "ms"}
