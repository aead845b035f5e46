"""Times the suite's models against the peers: `nox -s bench [-- MODEL... --rounds N]`."""

import argparse
import statistics
import sys

import numpy as np
from quantized import QUANTIZED
from suite import SUITE, obtain

from graphkiln import _core
from graphkiln.benchmark.harness import PEERS, Method, compare
from graphkiln.cli import bench, loading, terminal

MODELS = SUITE | QUANTIZED


def parse():
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"among {', '.join(MODELS)}")
    parser.add_argument("--threads", type=loading.positive, default=2, metavar="N")
    parser.add_argument("--obtain", action="store_true", help="only fill the cache of models")
    bench.add_method_arguments(parser)
    parser.set_defaults(against=PEERS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in MODELS]:
        parser.error(f"the suite has no {', '.join(unknown)}; it has {', '.join(MODELS)}")
    return arguments


def measure(name, model, inputs, arguments):
    method = Method(
        arguments.threads,
        arguments.rounds,
        tolerance=arguments.tolerance,
        min_cosine=MODELS[name].min_cosine,
    )
    with terminal.progress(name, animate=False) as show:
        feeds = dict(np.load(inputs))
        return compare(model, feeds, arguments.against, method, lambda s: show(f"{name}: {s}"))


def main():
    arguments = parse()
    files = {name: obtain(name, MODELS) for name in arguments.models or SUITE}
    if arguments.obtain:
        return 0
    comparisons = {name: measure(name, *paths, arguments) for name, paths in files.items()}
    status = bench.report(comparisons, arguments.json)
    ratios = [comparison.ratio for comparison in comparisons.values()]
    if not arguments.json and None not in ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"Geometric mean: {mean:.2f}× the faster peer, with {_core.instruction_set()}.")
        for suffix, field in ((".onnx", "first_seconds"), (".kiln", "compiled_first_seconds")):
            starts = (c.start_ratio(getattr(c.ours, field)) for c in comparisons.values())
            print(f"First result from {suffix}: {statistics.geometric_mean(starts):.2f}×.")
    return status


if __name__ == "__main__":
    sys.exit(main())
