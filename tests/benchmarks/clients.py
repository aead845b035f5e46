"""Throughput and tail latency under concurrent clients: `nox -s bench -- clients [--publish]`.

Each engine's settings compete first, and its best is then measured anew against the others' best.
"""

import argparse
import contextlib
import math
import os
import re
import statistics
import time
from dataclasses import dataclass, field

import numpy as np
import publishing
from suite import obtain

from graphkiln.benchmark import accuracy, clients, harness
from graphkiln.benchmark.process import Process
from graphkiln.benchmark.ratios import median_ratio
from graphkiln.cli import loading, terminal

CORES = 2
CLIENTS = (2, 8)
# Each model's share of the time.
MODELS = {"minilm": 1, "resnet50": 2}
SETTINGS = {
    "graphkiln": {"1 thread": {"threads": 1}, "2 threads": {"threads": 2}},
    "onnxruntime": {
        "1 thread": {"threads": 1},
        "2 threads": {"threads": 2},
        "2 threads, no spinning": {"threads": 2, "spins": False},
    },
    "openvino": {
        "throughput hint": {"threads": CORES},
        "1 stream": {"threads": CORES, "streams": 1},
        "2 streams": {"threads": CORES, "streams": 2},
    },
}
TITLES = dict(zip(SETTINGS, publishing.ENGINES, strict=True))
HEATS = 2  # the rounds in which settings compete
FEWEST_ROUNDS = 6  # for an interval
PLANNED_ROUNDS = 8
HEADER = ["Model", "Clients", "Engine", "Best setting", "Requests/s", "p99, ms", "Requests"]
HEADER += ["Ratio", "95% interval"]
MEASURED = re.compile(r"(<!-- clients -->\n).*?(<!-- end of clients -->)", re.DOTALL)


@dataclass
class Entrant:
    engine: str
    setting: str
    process: Process
    expected: list
    rates: list = field(default_factory=list)
    latencies: list = field(default_factory=list)
    error: float = 0

    def turn(self, requests):
        seconds, latencies, outputs = self.process.ask("turn", requests)
        self.rates.append(len(latencies) / seconds)
        self.latencies += latencies
        self.error = max(self.error, *(accuracy.error(each, self.expected) for each in outputs))

    def anew(self):
        return Entrant(self.engine, self.setting, self.process, self.expected, error=self.error)

    @property
    def rate(self):
        return statistics.median(self.rates)

    @property
    def is_right(self):
        return self.error <= accuracy.TOLERANCE


def play_round(entrants, number, requests):
    for entrant in entrants[:: -1 if number % 2 else 1]:
        entrant.turn(requests)


def race(entrants, count, deadline, fewest_rounds):
    """Each engine's best setting for `count` clients, with its measurements. Ours comes first."""
    for entrant in entrants:
        entrant.process.ask("admit", count)
    # Not counted: each client's first request may allocate and plan.
    warmed = [entrant.anew() for entrant in entrants]
    play_round(warmed, 0, count)
    # A heat has half the requests of a round, and every turn is a whole number for each client.
    turns = HEATS * len(entrants) / 2 + PLANNED_ROUNDS * len(SETTINGS)
    affordable = statistics.median(e.rate for e in warmed) * (deadline - time.monotonic()) / turns
    each = max(2, round(affordable / count))
    heats = [entrant.anew() for entrant in warmed]
    for number in range(HEATS):
        play_round(heats, number, math.ceil(each / 2) * count)
    best = [
        max((e for e in heats if e.engine == engine), key=lambda e: max(e.rates)).anew()
        for engine in SETTINGS
    ]
    best[0].error = max(e.error for e in heats if e.engine == "graphkiln")
    rounds, began = 0, time.monotonic()
    while rounds < fewest_rounds or (now := time.monotonic()) + (now - began) / rounds < deadline:
        play_round(best, rounds, each * count)
        rounds += 1
    return best


def measure(name, deadline, fewest_rounds, show):
    """Finalists by the number of clients."""
    model, inputs = obtain(name)
    feeds = dict(np.load(inputs))
    _, expected = harness.reference(feeds, {"path": str(model), "threads": CORES})
    with contextlib.ExitStack() as stack:
        entrants, finalists = [], {}
        for engine, settings in SETTINGS.items():
            for setting, options in settings.items():
                show(f"{name}: loading with {engine}, {setting}")
                process = stack.enter_context(Process(engine, clients.__file__))
                process.ask("start", engine, feeds, options | {"path": str(model)})
                entrants.append(Entrant(engine, setting, process, expected))
        for done, count in enumerate(CLIENTS):
            show(f"{name}: {count} clients")
            now = time.monotonic()
            end = now + (deadline - now) / (len(CLIENTS) - done)
            finalists[count] = race(entrants, count, end, fewest_rounds)
    return finalists


def rows(name, count, finalists):
    ours = finalists[0]
    for entrant in finalists:
        is_ours = entrant is ours
        ratio = None if is_ours or not ours.is_right else median_ratio(ours.rates, entrant.rates)
        tail = np.percentile(entrant.latencies, 99, method="inverted_cdf")
        yield [
            *((name, str(count)) if is_ours else ("", "")),
            TITLES[entrant.engine]
            + ("" if entrant.is_right else f", WRONG by {entrant.error:.0e}"),
            entrant.setting,
            f"{entrant.rate:.1f}",
            f"{1000 * tail:.0f}",
            str(len(entrant.latencies)),
            *(publishing.with_interval(ratio) if ratio else ("", "")),
        ]


def publish(table):
    page = publishing.DOCS / "performance.md"
    hardware = publishing.hardware(CORES).replace(f"and {CORES} threads for each engine, ", "")
    lines = [HEADER, ["---", "--:", "---", "---", *["--:"] * 5], *table]
    text = "\n".join([hardware, "", *(f"| {' | '.join(cells)} |" for cells in lines)])
    page.write_text(MEASURED.sub(lambda m: f"{m[1]}{text}\n{m[2]}", page.read_text()))


def main(words):
    parser = argparse.ArgumentParser(prog="nox -s bench -- clients", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"among {', '.join(MODELS)}")
    parser.add_argument("--seconds", type=loading.positive, default=110, help="in all")
    parser.add_argument("--rounds", type=loading.positive, default=FEWEST_ROUNDS, help="at least")
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/")
    arguments = parser.parse_args(words)
    if unknown := [name for name in arguments.names if name not in MODELS]:
        parser.error(f"there is no {', '.join(unknown)}; there are {', '.join(MODELS)}")
    if arguments.publish and (arguments.names or arguments.rounds < FEWEST_ROUNDS):
        parser.error(f"--publish takes all the models, and at least {FEWEST_ROUNDS} rounds")
    names = list(dict.fromkeys(arguments.names or MODELS))
    for name in names:
        obtain(name)
    # Clients are threads too, so an engine would otherwise take more cores than its setting says.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    deadline, table, is_right = time.monotonic() + arguments.seconds, [], True
    with terminal.progress("Starting", animate=False) as show:
        for done, name in enumerate(names):
            now, share = time.monotonic(), MODELS[name] / sum(MODELS[n] for n in names[done:])
            races = measure(name, now + (deadline - now) * share, arguments.rounds, show)
            for count, finalists in races.items():
                table += rows(name, count, finalists)
                is_right &= finalists[0].is_right
    terminal.print_table(HEADER, table, left=4)
    print("The ratio is Graphkiln's requests per second over that engine's.")
    if arguments.publish and is_right:
        publish(table)
    return 0 if is_right else 1
