"""Times the suite's models against the peers: `nox -s bench [-- MODEL... --rounds N]`.

With --search, it searches the second suite's models first, and times the results.
"""

import argparse
import statistics
import sys

import numpy as np
import publishing
from further import FURTHER
from quantized import QUANTIZED
from searched import SEARCHED
from suite import SUITE, obtain
from variants import VARIANTS

from graphkiln import _core, load, search
from graphkiln.benchmark.harness import PEERS, Method, compare
from graphkiln.cli import bench, loading, terminal
from graphkiln.search import timing

OTHERS = VARIANTS | QUANTIZED | FURTHER
MODELS = SUITE | OTHERS | SEARCHED


def parse():
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"among {', '.join(MODELS)}")
    parser.add_argument("--threads", type=loading.positive, default=2, metavar="N")
    parser.add_argument("--obtain", action="store_true", help="only fill the cache of models")
    parser.add_argument("--publish", action="store_true", help="rewrite docs/performance.md")
    parser.add_argument("--search", action="store_true", help="search each model first")
    parser.add_argument("--budget", type=loading.positive, default=search.DEFAULT_BUDGET)
    bench.add_method_arguments(parser)
    parser.set_defaults(against=PEERS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in MODELS]:
        parser.error(f"the suite has no {', '.join(unknown)}; it has {', '.join(MODELS)}")
    return arguments


def search_and_save(name, model, inputs, arguments):
    """Returns the result's path. Its gain is measured anew, free of the luck that chose it."""
    feeds, path = dict(np.load(inputs)), model.with_name("searched.kiln")
    default = load(model, threads=arguments.threads)
    with terminal.progress(name, animate=False) as show:
        best, report = search.search(default, feeds, arguments.budget, show)
    best.save(path)
    best = load(path, threads=arguments.threads)
    pairs = [
        [timing.seconds(m, feeds) for m in (default, best)] for _ in range(3 * arguments.rounds)
    ]
    before, after, noise = timing.judge(pairs[1:])
    gain = f"{before * 1e3:.2f} ms by default, {after * 1e3:.2f} ms searched, {before / after:.2f}×"
    for line in (*report.lines(), f"{name}: {gain} (noise {noise:.0%})"):
        terminal.note(line)
    return str(path)


def measure(name, model, inputs, arguments):
    ours = {"path": search_and_save(name, model, inputs, arguments)} if arguments.search else {}
    method = Method(
        arguments.threads,
        arguments.rounds,
        tolerance=arguments.tolerance,
        min_cosine=MODELS[name].min_cosine,
        options=ours,
    )
    with terminal.progress(name, animate=False) as show:
        feeds = dict(np.load(inputs))
        return compare(model, feeds, arguments.against, method, lambda s: show(f"{name}: {s}"))


def publish(arguments):
    files = {name: obtain(name, MODELS) for name in SUITE | OTHERS}
    groups = []
    for names, arguments.threads in ((SUITE, 2), (SUITE, 1), (OTHERS, 2)):
        groups.append({name: measure(name, *files[name], arguments) for name in names})
        if status := bench.report(groups[-1], arguments.json):
            return status
    publishing.publish(*groups)
    return 0


def main():
    arguments = parse()
    if arguments.publish:
        return publish(arguments)
    names = arguments.models or (SEARCHED if arguments.search else SUITE)
    files = {name: obtain(name, MODELS) for name in names}
    if arguments.obtain:
        return 0
    comparisons = {name: measure(name, *paths, arguments) for name, paths in files.items()}
    status = bench.report(comparisons, arguments.json)
    ratios = [comparison.ratio for comparison in comparisons.values()]
    if not arguments.json and None not in ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"Geometric mean: {mean:.2f}× the faster peer, with {_core.instruction_set()}.")
        fields = {} if arguments.search else {".onnx": "first_seconds"}
        for suffix, field in (fields | {".kiln": "compiled_first_seconds"}).items():
            starts = (c.start_ratio(getattr(c.ours, field)) for c in comparisons.values())
            print(f"First result from {suffix}: {statistics.geometric_mean(starts):.2f}×.")
    return status


if __name__ == "__main__":
    sys.exit(main())
