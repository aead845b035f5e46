"""`graphkiln bench`: times a model, alone or against other engines and builds."""

import argparse
import functools
import math
import os
import shutil
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graphkiln.benchmark.harness import PEERS, Method, compare
from graphkiln.benchmark.results import MEASURES, Comparison, Result
from graphkiln.cli import feeds, loading
from graphkiln.cli.terminal import note, print_json, print_table, progress

_LOAD_OPTIONS = ("device", "optimize", "fallback", "disable")
# Each measure's title and unit.
_FOOTPRINT = {
    "first_seconds": ("first result ms", 1e-3),
    "compiled_first_seconds": ("from .kiln", 1e-3),
    "peak_bytes": ("peak MB", 1e6),
    "compiled_peak_bytes": ("from .kiln", 1e6),
}
_HEADER = (
    *("model", "engine", "ms", "spread", "rounds", "ratio", "interval", "error"),
    *(title for title, _ in _FOOTPRINT.values()),
    "arena/bound",
)


def _rivals(peers: Sequence[str], text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(map(os.path.expanduser, filter(None, text.split(",")))))
    for name in names:
        if name not in peers and not ("/" in name and shutil.which(name)):
            raise argparse.ArgumentTypeError(
                f'"{name}" is not one of {", ".join(peers)}, nor the path of a Python interpreter'
            )
    return names


def add_method_arguments(parser: argparse.ArgumentParser, peers: Sequence[str] = PEERS) -> None:
    """The arguments that this command shares with the benchmark suite."""
    parser.add_argument(
        "--against",
        type=functools.partial(_rivals, peers),
        default=(),
        metavar="A,B",
        help=f"among {', '.join(peers)}, or the path of the Python that has another Graphkiln",
    )
    parser.add_argument(
        "--rounds",
        type=loading.positive,
        metavar="N",
        help=f"turns that each engine takes (default: {Method.fewest_rounds} to "
        f"{Method.most_rounds}, as fit in {Method.budget_seconds} s)",
    )
    parser.add_argument(
        "--starts",
        type=loading.positive,
        metavar="N",
        help=f"times that each engine starts anew (default: {Method.starts})",
    )
    loading.add_tolerance_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def method_from(
    arguments: argparse.Namespace, threads: int, precision: str | None = None, **more: Any
) -> Method:
    """The method that those arguments ask for."""
    return Method(
        threads,
        starts=arguments.starts or min(Method.starts, arguments.rounds or Method.starts),
        fewest_rounds=arguments.rounds or Method.fewest_rounds,
        most_rounds=arguments.rounds or Method.most_rounds,
        tolerance=loading.chosen_tolerance(arguments, precision),
        **more,
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    add_method_arguments(parser)
    feeds.add_arguments(parser)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.4g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def _cells(comparison: Comparison, result: Result) -> Iterator[str]:
    yield result.engine
    if result.failure:
        yield "failed"
        return
    yield milliseconds(result.median())
    yield f"{result.spread:.0%}"
    yield str(len(result.samples["seconds"]))
    ratio = comparison.ratio(result.engine)
    yield from (f"{ratio.value:.3f}×", ratio.interval) if ratio else ("", "")
    error = f"{result.error:.1e}" if result.cosine is None else f"cos {result.cosine:.4f}"
    yield error if result.right else f"WRONG {error}"
    for measure, (_, unit) in _FOOTPRINT.items():
        figure, ratio = result.median(measure) / unit, comparison.ratio(result.engine, measure)
        words = [] if math.isnan(figure) else [f"{figure:.0f}"]
        yield " ".join([*words, f"({ratio.value:.2f}×)"] if ratio else words)
    bound = result.lower_bound_bytes
    yield f"{result.arena_bytes / bound:.3f}" if bound else ""


def print_results(comparisons: Mapping[str, Comparison]) -> None:
    rows = [
        dict(enumerate([name if result is comparison.ours else "", *_cells(comparison, result)]))
        for name, comparison in comparisons.items()
        for result in comparison.results
    ]
    filled = [column for column in range(len(_HEADER)) if any(row.get(column) for row in rows)]
    print_table(
        [_HEADER[column] for column in filled],
        ([row.get(column, "") for column in filled] for row in rows),
        left=2,
    )
    for setting in dict.fromkeys((c.threads, c.reference) for c in comparisons.values()):
        print("Threads: {}. Errors are against {}.".format(*setting))


def as_json(comparison: Comparison) -> dict[str, Any]:
    def record(result: Result) -> dict[str, Any]:
        ratios = {measure: comparison.ratio(result.engine, measure) for measure in MEASURES}
        return {
            **vars(result),
            **{measure: result.median(measure) for measure in MEASURES},
            "rounds": result.samples.get("seconds", []),
            "spread": result.spread,
            "ratios": {measure: ratio._asdict() for measure, ratio in ratios.items() if ratio},
        }

    ratio = comparison.ratio()
    return vars(comparison) | {
        "results": [record(result) for result in comparison.results],
        "ratio": ratio and ratio.value,
        "interval": ratio and [ratio.low, ratio.high],
    }


def conclude(comparisons: Mapping[str, Comparison]) -> int:
    """Notes each failure, and returns 1 if Graphkiln failed or was wrong on any model."""
    for name, comparison in comparisons.items():
        for result in comparison.results:
            if result.failure:
                # A peer's message can fill a screen. The JSON has all of it.
                is_ours = result is comparison.ours
                reason = result.failure if is_ours else textwrap.shorten(result.failure, 300)
                note(f"{result.engine} failed on {name}: {reason}")
    return 0 if all(comparison.ours.right for comparison in comparisons.values()) else 1


def main(arguments: argparse.Namespace) -> int:
    model = loading.load_model(arguments)
    inputs, threads = feeds.gather(model, arguments), model._core.threads()
    precision = model.precision
    del model  # Each engine loads it in a process of its own.
    path = loading.model_path(arguments)
    options = {name: getattr(arguments, name) for name in _LOAD_OPTIONS}
    if arguments.precision:  # Another build may be too old to take the option.
        options["precision"] = arguments.precision
    method = method_from(arguments, threads, precision, options=options)
    with progress("Starting", animate=False) as show:
        comparison = compare(path, inputs, arguments.against, method, show)
    if arguments.json:
        print_json({path.name: as_json(comparison)})
    else:
        print_results({path.name: comparison})
    return conclude({path.name: comparison})
