"""Compares a divided model with one process: mpiexec -n N python parallel.py MODEL STRATEGY

It prints the largest difference of the outputs. With --time it also alternates between one
one-thread process and N one-thread ranks, and with --tokens it compares generated text.
"""

import argparse
import statistics
import time
from itertools import islice

import numpy as np
from mpi4py import MPI
from suite import obtain

import graphkiln
from graphkiln import distributed

PROMPT = [1, 4093, 198, 2020, 314, 253, 7188, 1135, 47, 2, 198, 1, 520, 9531, 198]
MICRO_BATCHES = 48  # enough that filling and draining the pipeline count for little


def rest():
    """Waits for all ranks without spinning, which would slow the one that is being timed."""
    arrival = MPI.COMM_WORLD.Ibarrier()
    while not arrival.Test():
        time.sleep(0.005)
    MPI.COMM_WORLD.Barrier()


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare_times(model, whole, batches, rounds):
    """Whole copies that run side by side show how much the host's cores can give together."""

    def run_whole():
        for feeds in batches:
            whole.run(feeds)

    one, divided, copies = [], [], []
    for _ in range(rounds):
        one.append(seconds(run_whole) if model.rank == 0 else 0)
        rest()
        divided.append(seconds(lambda: model.run_many(batches)))
        copies.append(MPI.COMM_WORLD.allreduce(seconds(run_whole), MPI.MAX) / model.ranks)
    if model.rank == 0:
        for name, times in {"one process": one, "divided": divided, "copies": copies}.items():
            median, least = (1e3 * pick(times) / len(batches) for pick in (statistics.median, min))
            gain = statistics.median(one) / statistics.median(times)
            print(f"{name}: {median:.1f} ms per input (least {least:.1f}), speed-up {gain:.2f}")


def generate(model, prompt):
    """Greedy tokens from the suite's export, which may be divided among ranks."""
    session = model.session()
    new, seen = prompt, 0
    while True:
        total = seen + len(new)
        feeds = {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(seen, total)[None],
        }
        new, seen = [int(session.run(feeds)["logits"][0, -1].argmax())], total
        yield new[0]


def compare_tokens(model, alone, count):
    actual = list(islice(generate(model, PROMPT), count))
    if alone:
        equal = sum(map(int.__eq__, actual, islice(generate(alone, PROMPT), count)))
        print(f"{equal} of {count} greedy tokens are equal")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name from the suite")
    parser.add_argument("strategy", choices=["tensor", "pipeline"])
    parser.add_argument("--time", type=int, default=0, metavar="ROUNDS")
    parser.add_argument("--tokens", type=int, default=0)
    arguments = parser.parse_args()
    is_first = MPI.COMM_WORLD.rank == 0
    path, inputs = MPI.COMM_WORLD.bcast(obtain(arguments.model) if is_first else None)
    feeds = dict(np.load(inputs))
    model = distributed.load(path, arguments.strategy, threads=1)
    results = model.run(feeds)
    alone = graphkiln.load(path, threads=1) if is_first else None
    if alone:
        expected = alone.run(feeds)
        errors = [(np.abs(results[k] - x).max(), np.abs(x).max()) for k, x in expected.items()]
        absolute, relative = max(e for e, _ in errors), max(e / scale for e, scale in errors)
        print(f"{arguments.model} on {model.ranks} ranks differs by at most {absolute:.1e},")
        print(f"which is {relative:.1e} of an output's largest value")
    rest()
    if arguments.time:
        count = MICRO_BATCHES if arguments.strategy == "pipeline" else 1
        whole = alone or graphkiln.load(path, threads=1)
        compare_times(model, whole, [feeds] * count, arguments.time)
    if arguments.tokens:
        compare_tokens(model, alone, arguments.tokens)


if __name__ == "__main__":
    main()
