"""`graphkiln bench`: times a model, alone or against other engines."""

import argparse
import dataclasses
import math
import textwrap
from collections.abc import Iterator, Mapping

from graphkiln.benchmark.harness import PEERS, Comparison, Method, Result, compare
from graphkiln.cli import feeds, loading
from graphkiln.cli.terminal import note, print_json, print_table, progress

_LOAD_OPTIONS = ("device", "optimize", "fallback", "disable")
_FOOTPRINT = ("peak MB", "arena/bound", "first result ms", "from .kiln")


def _peers(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(filter(None, text.split(","))))
    for name in names:
        if name not in PEERS:
            raise argparse.ArgumentTypeError(f'"{name}" is not one of {", ".join(PEERS)}')
    return names


def add_method_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that this command shares with the benchmark suite."""
    parser.add_argument(
        "--against", type=_peers, default=(), metavar="A,B", help=f"among {', '.join(PEERS)}"
    )
    parser.add_argument(
        "--rounds",
        type=loading.positive,
        default=Method.rounds,
        metavar="N",
        help="turns that each engine takes (default: %(default)s)",
    )
    parser.add_argument(
        "--tolerance",
        type=loading.tolerance,
        default=Method.tolerance,
        help="the largest error that counts as right (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    add_method_arguments(parser)
    feeds.add_arguments(parser)


def _start(comparison: Comparison, seconds: float) -> str:
    ratio = comparison.start_ratio(seconds)
    return (
        ""
        if math.isnan(seconds)
        else f"{seconds * 1e3:.0f}" + (f" ({ratio:.1f}×)" if ratio else "")
    )


def _cells(comparison: Comparison, result: Result) -> Iterator[str]:
    ratio = comparison.ratio if result is comparison.ours else None
    yield result.engine
    if result.failure:
        yield from ("failed", *[""] * 7)
        return
    yield f"{result.seconds * 1e3:.4g}"
    yield f"{result.spread:.0%}"
    yield "" if ratio is None else f"{ratio:.2f}×"
    error = f"{result.error:.1e}" if result.cosine is None else f"cos {result.cosine:.4f}"
    yield error if result.right else f"WRONG {error}"
    yield f"{result.peak_bytes / 1e6:.0f}"
    bound = result.lower_bound_bytes
    yield f"{result.arena_bytes / bound:.3f}" if bound else ""
    if result is comparison.ours:
        yield from (
            _start(comparison, s) for s in (result.first_seconds, result.compiled_first_seconds)
        )
    else:
        yield from (f"{result.first_seconds * 1e3:.0f}", "")


def report(comparisons: Mapping[str, Comparison], as_json: bool) -> int:
    """Prints the results, and returns 1 if Graphkiln failed or was wrong on any model."""
    if as_json:
        print_json({k: dataclasses.asdict(c) | {"ratio": c.ratio} for k, c in comparisons.items()})
    else:
        print_table(
            ("model", "engine", "ms", "spread", "ratio", "error", *_FOOTPRINT),
            (
                [name if result is comparison.ours else "", *_cells(comparison, result)]
                for name, comparison in comparisons.items()
                for result in comparison.results
            ),
            left=2,
        )
        for setting in dict.fromkeys((c.threads, c.reference) for c in comparisons.values()):
            print("Threads: {}. Errors are against {}.".format(*setting))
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
    inputs, threads = feeds.gather(model.inputs, arguments), model._core.threads()
    del model  # Each engine loads it in a process of its own.
    path = loading.model_path(arguments)
    method = Method(
        threads=threads,
        rounds=arguments.rounds,
        tolerance=arguments.tolerance,
        options={name: getattr(arguments, name) for name in _LOAD_OPTIONS},
    )
    with progress("Starting", animate=False) as show:
        comparison = compare(path, inputs, arguments.against, method, show)
    return report({path.name: comparison}, arguments.json)
