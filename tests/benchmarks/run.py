"""Times suites of models against the peers: `nox -s bench [-- SUITE... MODEL... --rounds N]`.

With --search, it searches each model first, and times the results.
As the first word, `operators` times single operators instead, and `clients` concurrent requests.
"""

import argparse
import sys

import clients
import language
import narrow
import numpy as np
import operators
import publishing
from further import FURTHER
from language import LANGUAGE
from searched import SEARCHED
from suite import CORE, obtain
from wide import WIDE

from graphkiln import _core, load, search
from graphkiln.benchmark.harness import PEERS, compare
from graphkiln.benchmark.results import FASTER_PEER, MEASURES, is_build, mean_ratio
from graphkiln.cli import bench, loading, terminal
from graphkiln.search import timing

SUITES = {"core": CORE, "wide": WIDE, "language": LANGUAGE}
MODELS = CORE | WIDE | LANGUAGE | FURTHER | SEARCHED
ALL_PEERS = (*PEERS, *language.PEERS)
NAMES = SUITES | narrow.SUITES | MODELS
CHOICES = ", ".join(NAMES)


def parse():
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"among {CHOICES}")
    parser.add_argument("--threads", type=loading.positive, default=2, metavar="N")
    parser.add_argument("--obtain", action="store_true", help="only fill the cache of models")
    parser.add_argument("--publish", action="store_true", help="rewrite the figures in docs/")
    parser.add_argument("--search", action="store_true", help="search each model first")
    parser.add_argument("--budget", type=loading.positive, default=search.DEFAULT_BUDGET)
    bench.add_method_arguments(parser, ALL_PEERS)
    parser.set_defaults(against=ALL_PEERS)
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"there is no {', '.join(unknown)}; there are {CHOICES}")
    if narrow.SUITES.keys() & arguments.names:
        others = {*arguments.names} - {*narrow.SUITES}
        if others - {*CORE, *WIDE} or arguments.search or arguments.json:
            parser.error("a precision suite takes core and wide models, and no --search or --json")
        if others and arguments.publish:
            parser.error("--publish takes whole suites")
    elif arguments.publish:
        peers = tuple(rival for rival in arguments.against if not is_build(rival))
        if {*arguments.names} - {*SUITES} or arguments.search or peers != ALL_PEERS:
            parser.error("--publish takes whole suites, as they are, against all the peers")
        if "language" in arguments.names and (missing := language.missing_peers()):
            parser.error(f"--publish needs {' and '.join(missing)} installed")
        arguments.names = ["core", "wide", *arguments.names]
    return arguments


def chosen(arguments):
    """The models' names, in groups that each get a table and a geometric mean."""
    names = dict.fromkeys(arguments.names or (SEARCHED if arguments.search else ["core"]))
    groups = {name: [*SUITES[name]] for name in names if name in SUITES}
    single = [name for name in names if name in MODELS]
    return groups | {"chosen": single} if single else groups


def search_and_save(name, model, feeds, arguments):
    """Returns the result's path. Its gain is measured anew, free of the luck that chose it."""
    path, default = model.with_name("searched.kiln"), load(model, threads=arguments.threads)
    with terminal.progress(name, animate=False) as show:
        best, report = search.search(default, feeds, arguments.budget, show)
    best.save(path)
    best = load(path, threads=arguments.threads)
    pairs = [[timing.seconds(m, feeds) for m in (default, best)] for _ in range(15)]
    before, after, noise = timing.judge(pairs[1:])
    gain = f"{before * 1e3:.2f} ms by default, {after * 1e3:.2f} ms searched, {before / after:.2f}×"
    for line in (*report.lines(), f"{name}: {gain} (noise {noise:.0%})"):
        terminal.note(line)
    return str(path)


def measure_language(name, arguments):
    method = bench.method_from(arguments, arguments.threads, min_cosine=MODELS[name].min_cosine)
    rivals = [rival for rival in arguments.against if rival not in PEERS]
    with terminal.progress(name, animate=False) as show:
        return dict(
            language.compare(name, rivals, method, arguments.rounds, lambda s: show(f"{name}: {s}"))
        )


def measure(name, arguments):
    """Comparisons by title."""
    if name in LANGUAGE:
        return measure_language(name, arguments)
    model, inputs = obtain(name, MODELS)
    feeds = dict(np.load(inputs))
    options = {"path": search_and_save(name, model, feeds, arguments)} if arguments.search else {}
    method = bench.method_from(
        arguments, arguments.threads, min_cosine=MODELS[name].min_cosine, options=options
    )
    rivals = [rival for rival in arguments.against if rival not in language.PEERS]
    with terminal.progress(name, animate=False) as show:
        return {name: compare(model, feeds, rivals, method, lambda s: show(f"{name}: {s}"))}


def geometric_means(comparisons, arguments):
    """By rival and measure."""
    # A search leaves only a .kiln file to start from.
    measures = [m for m in MEASURES if not arguments.search or m == "seconds" or "compiled" in m]
    for rival in (FASTER_PEER, *filter(is_build, arguments.against)):
        means = {measure: mean_ratio(comparisons.values(), rival, measure) for measure in measures}
        if any(means.values()):
            yield rival, {measure: mean for measure, mean in means.items() if mean}


def as_json(comparisons, arguments):
    return {
        "models": {name: bench.as_json(comparison) for name, comparison in comparisons.items()},
        "geometric_means": {
            rival: {measure: mean._asdict() for measure, mean in means.items()}
            for rival, means in geometric_means(comparisons, arguments)
        },
    }


def print_group(title, comparisons, arguments):
    bench.print_results(comparisons)
    for rival, means in geometric_means(comparisons, arguments):
        print(f"Geometric means of the {title} models, {rival} over ours:")
        print(*(f"  {MEASURES[measure]}: {mean}" for measure, mean in means.items()), sep="\n")
    print(f"Kernels: {_core.instruction_set()}.\n", flush=True)


def main():
    if sys.argv[1:2] == ["operators"]:
        return operators.main(sys.argv[2:])
    if sys.argv[1:2] == ["clients"]:
        return clients.main(sys.argv[2:])
    arguments = parse()
    if narrow.SUITES.keys() & arguments.names:
        return narrow.main(arguments)
    groups = chosen(arguments)
    for names in groups.values():
        for name in names:
            obtain(name, MODELS)
    if arguments.obtain:
        return 0
    measured, status = {}, 0
    for title, names in groups.items():
        measured[title] = {k: c for name in names for k, c in measure(name, arguments).items()}
        if not arguments.json:
            print_group(title, measured[title], arguments)
        status |= bench.conclude(measured[title])
    if arguments.json:
        terminal.print_json({title: as_json(group, arguments) for title, group in measured.items()})
    if arguments.publish and status == 0:
        publishing.publish(measured)
    return status


if __name__ == "__main__":
    sys.exit(main())
