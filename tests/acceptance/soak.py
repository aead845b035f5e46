"""Mixes models, shapes, threads and injected errors, and checks each result and the memory.

A result of a random graph must have the bits of the first for its inputs, which ONNX Runtime has
confirmed. The others are checked against NumPy.
"""

import argparse
import collections
import ctypes
import gc
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from harness import assert_close, normal, parse, reference
from random_graphs import Graph
from random_steps import IMAGES, MOVES, POINTWISE, ROWS

import graphkiln
from graphkiln import custom

THREADS, ROUNDS = 8, 40
SHAPES = 24  # per model, which is more than it keeps plans for
# What is resident wanders by some 5 MB from round to round. What malloc has handed out does not.
MOST_GROWTH = {"MB resident": 8, "MB allocated": 0.5, "mappings": 16, "files": 0, "threads": 0}

CACHE = """g (float[?, 8] x, float[?, 8] past, float[8] sum) => (y, present, next) {
    present = Concat<axis=0>(past, x)  top = ReduceMax<keepdims=0>(present, axes)
    next = soak.add_(sum, top)  y = Neg(next) }"""
LOOP = """g (int64 n, float[?] x) => (y) {
    y = Loop<body = b (int64 i, bool go, float[?] v) => (bool go, float[?] w) {
        w = Neg(v) }>(n, , x)
}"""
EXPAND = "g (float x, int64[1] n) => (y) { e = Expand(x, n)  y = NonZero(e) }"


def add_unless_large(total, x):
    if x.max() > 100:
        raise RuntimeError("injected")
    total += x


class Subject:
    """A random model in each form that it loads from, with inputs and their results."""

    def __init__(self, seed, folder):
        g = Graph(seed)
        if seed % 2:
            g.input("batch", g.pick([3, 16, 32]), "height", g.pick(["width", 19]))
        else:
            g.input("batch", "length", g.pick([48, 256]))
        g.grow(POINTWISE + MOVES + (IMAGES if seed % 2 else ROWS) * 3, 10)
        proto = g.model()
        self.sources = [proto.SerializeToString(), folder / f"{seed}.kiln"]
        self.model = graphkiln.load(proto)
        self.model.save(self.sources[1])
        self.cases = [
            (feeds, self.model.run(feeds)) for feeds in (g.feeds() for _ in range(SHAPES))
        ]
        for feeds, results in self.cases:
            assert_close(list(results.values()), reference(proto, feeds), 2e-4)


def allocated_bytes():
    class Figures(ctypes.Structure):
        _fields_ = (("all", ctypes.c_size_t * 10),)

    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = Figures
    figures = ask().all
    return figures[4] + figures[7]  # hblkhd and uordblks


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        assert (array.shape, array.tobytes()) == (expected[name].shape, expected[name].tobytes()), (
            name
        )


class Soak:
    def __init__(self, folder, models):
        self.subjects = [Subject(seed, folder) for seed in range(models)]
        self.operator = custom.define("soak::add_(Tensor(a!) total, Tensor x) -> Tensor(a!)")
        self.operator.kernel(add_unless_large)
        self.cache = graphkiln.load(parse(CACHE, axes=[0]))
        self.loop = graphkiln.load(parse(LOOP))
        self.expands = [graphkiln.load(parse(EXPAND), memory_limit=n) for n in (None, 10**6)]
        self.actions = [
            *[self.run] * 8,
            *(self.run_into_arrays, self.run_for_one_output, self.converse, self.reload, self.trim),
            *(self.feed_badly, self.time_out, self.exhaust_memory, self.load_damaged),
        ]
        self.counts, self.seeds = collections.Counter(), itertools.count()
        self.pool = ThreadPoolExecutor(THREADS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.pool.shutdown()
        self.operator.remove()

    def run(self, subject, choose):
        feeds, expected = choose(subject.cases)
        assert_same(subject.model.run(feeds), expected)

    def run_into_arrays(self, subject, choose):
        feeds, expected = choose(subject.cases)
        out = {name: np.full_like(array, 7) for name, array in expected.items()}
        subject.model.run(feeds, out=out)
        assert_same(out, expected)

    def run_for_one_output(self, subject, choose):
        feeds, expected = choose(subject.cases)
        name = choose(list(expected))
        assert_same(subject.model.run(feeds, name), {name: expected[name]})

    def converse(self, _, choose):
        """A session, some of whose runs fail in a custom operator."""
        session = self.cache.session({"present": "past", "next": "sum"})
        past, total = normal(0, 8), np.zeros(8, np.float32)
        for step in range(choose(range(2, 30))):
            x = normal(choose(range(1, 9)), 8, seed=step)
            if step % 7 == 1:
                with pytest.raises(graphkiln.Error, match="injected"):
                    session.run({"x": x + 1000})
            past = np.concatenate([past, x])
            total += past.max(0)
            assert_same(session.run({"x": x}), {"y": -total})
        assert_same(session.state, {"past": past, "sum": total})

    def reload(self, subject, choose):
        """Replaces the model and its file under the threads that are using them."""
        subject.model = graphkiln.load(choose(subject.sources), threads=choose([1, 2, 3, 4]))
        if choose(range(8)) == 0:
            subject.model.save(subject.sources[1])
        self.run(subject, choose)

    def trim(self, subject, _):
        subject.model.trim()

    def feed_badly(self, subject, choose):
        feeds, _ = choose(subject.cases)
        with pytest.raises(graphkiln.InputError):
            subject.model.run(feeds | {"x0": choose([None, feeds["x0"][0], "text"])})

    def time_out(self, _, choose):
        x = normal(choose(range(1, 5000)))
        with pytest.raises(graphkiln.ResourceError, match="timeout"):
            self.loop.run({"n": 2**62, "x": x}, timeout=0.001)
        assert_same(self.loop.run({"n": 3, "x": x}), {"y": -x})

    def exhaust_memory(self, _, choose):
        model, count = choose(self.expands), choose(range(1000))
        with pytest.raises(graphkiln.ResourceError):
            model.run({"x": 1, "n": [2**50]})
        assert_same(model.run({"x": 1, "n": [count]}), {"y": np.arange(count)[None]})

    def load_damaged(self, subject, choose):
        data = subject.sources[1].read_bytes()
        with pytest.raises(graphkiln.ModelError):
            graphkiln.load(data[: choose(range(len(data)))])

    def round(self, seconds):
        """Each thread takes all the actions in any order, at least once."""
        end = time.monotonic() + seconds

        def work(seed):
            chance, done = random.Random(seed), collections.Counter()
            while not done or time.monotonic() < end:
                for action in chance.sample(self.actions, len(self.actions)):
                    action(chance.choice(self.subjects), chance.choice)
                    done[action.__name__] += 1
            return done

        for done in self.pool.map(work, itertools.islice(self.seeds, THREADS)):
            self.counts += done

    def footprint(self):
        """The resident memory as it is, and the rest once the models have dropped their caches."""
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        for model in (self.cache, self.loop, *self.expands, *(s.model for s in self.subjects)):
            model.trim()
        mappings = Path("/proc/self/maps").read_text().count("\n")
        files, threads = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
        figures = resident / 1e6, allocated_bytes() / 1e6, mappings, files, threads
        return dict(zip(MOST_GROWTH, figures, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds, marks = parser.parse_args().seconds, []
    with tempfile.TemporaryDirectory() as folder, Soak(Path(folder), models=24) as soak:
        for _ in range(ROUNDS):
            soak.round(seconds / ROUNDS)
            marks.append(soak.footprint())
            figures = ", ".join(f"{value:.5g} {name}" for name, value in marks[-1].items())
            print(f"{soak.counts.total():,} actions right; {figures}", flush=True)
    print(", ".join(f"{name} {count:,}" for name, count in soak.counts.most_common()))
    # The first quarter fills the caches.
    quarter, grown = ROUNDS // 4, []
    for name, most in MOST_GROWTH.items():
        early, late = (
            statistics.median(mark[name] for mark in part)
            for part in (marks[quarter : 2 * quarter], marks[-quarter:])
        )
        print(f"{name}: {early:.5g} in the second quarter, {late:.5g} in the last")
        grown += [name] * (late - early > most)
    if grown:
        sys.exit(f"These have grown: {', '.join(grown)}")


if __name__ == "__main__":
    main()
