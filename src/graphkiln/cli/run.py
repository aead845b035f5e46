"""`graphkiln run`: runs a model once, then summarizes and saves its outputs."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln._base.names import check_known
from graphkiln.cli import arrays, feeds, loading
from graphkiln.cli.terminal import note, print_json, print_table, progress
from graphkiln.reports.folding import folded

_FIRST_VALUES = 4


def _array_file(text: str) -> Path:
    if Path(text).suffix not in (".npz", ".npy"):
        raise argparse.ArgumentTypeError(f'"{text}" does not end in .npz or .npy')
    return Path(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    parser.add_argument(
        "--parallel", choices=loading.STRATEGIES, help="divide it among the ranks of mpiexec"
    )
    feeds.add_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=_array_file, metavar="FILE", help="save outputs as .npz or .npy"
    )
    parser.add_argument("--select", action="append", metavar="NAME", help="only this output")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def _summarize(name: str, array: arrays.Array) -> dict[str, Any]:
    first = array.flat[:_FIRST_VALUES].tolist()
    summary = {"name": name, "dtype": str(array.dtype), "shape": array.shape}
    if array.dtype.kind in "OUSTc" or array.size == 0:
        return summary | {"min": None, "mean": None, "max": None, "first": list(map(str, first))}
    numbers = array if array.dtype.kind in "iu" else array.astype(np.float64)
    with np.errstate(all="ignore"):
        low, mean, high = numbers.min().item(), numbers.mean().item(), numbers.max().item()
    return summary | {"min": low, "mean": mean, "max": high, "first": first}


def _merged(name: str, family: list[dict[str, Any]]) -> dict[str, Any]:
    """One summary for outputs of one type and shape."""
    summary = family[0] | {"name": name}
    if len(family) > 1 and summary["mean"] is not None:
        with np.errstate(all="ignore"):
            for figure in ("min", "mean", "max"):
                summary[figure] = getattr(np, figure)([each[figure] for each in family]).item()
    return summary


def _cell(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_cell, value))
    return f"{value:.5g}" if isinstance(value, float) else "" if value is None else str(value)


def _run_alone(arguments: argparse.Namespace) -> dict[str, Any]:
    model = loading.load_model(arguments)
    check_known("output", arguments.select or (), model.outputs)

    def run(inputs: feeds.Feeds) -> dict[str, Any]:
        with progress("Running"):
            return model.run(inputs, outputs=arguments.select)

    return feeds.gather_and_run(model.inputs, arguments, run)[1]


def _run_in_job(arguments: argparse.Namespace) -> dict[str, Any] | None:
    """Rank 0 reads the inputs, and it alone gets results to report."""
    from graphkiln import distributed

    model = distributed.load(arguments.model, arguments.parallel, **loading.options(arguments))
    job = distributed.job.joined()
    with job.together("reading the inputs"):
        # One rank cannot try sizes alone, so the first guesses stand.
        inputs = feeds.gather_and_run(model.inputs, arguments, len)[0] if model.rank == 0 else None
    results = model.run(job.objects.bcast(inputs), outputs=arguments.select)
    return results if model.rank == 0 else None


def main(arguments: argparse.Namespace) -> int:
    is_divided = arguments.parallel or Path(arguments.model, "shards.json").is_file()
    results = _run_in_job(arguments) if is_divided else _run_alone(arguments)
    if results is None:
        return 0
    if arguments.output:
        arrays.write(arguments.output, results)
        note(f"Saved {arguments.output}")
    summaries = [_summarize(name, array) for name, array in arrays.flatten(results)]
    if arguments.json:
        print_json({"outputs": summaries})
    else:
        header = ("output", "type", "shape", "min", "mean", "max", "first values")
        if not arguments.select:
            families = folded(summaries, lambda s: s["name"], lambda s: (s["dtype"], s["shape"]))
            summaries = [_merged(*family) for family in families]
        print_table(header, ([*map(_cell, summary.values())] for summary in summaries), left=3)
    return 0
