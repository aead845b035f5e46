"""Runs that do not end in time: `mpiexec -n N python timeouts.py FUNCTION [ARGUMENT...]`.

A late rank waits at a barrier, which the others reach only once their run has stopped.
"""

import contextlib
import signal
import sys
import threading

import numpy as np
import pytest
from mpi4py import MPI
from networks import build, decoder, noise
from ranks import assert_same

import graphkiln
from graphkiln import distributed
from graphkiln.distributed import waiting

WORLD = MPI.COMM_WORLD
SHORT, LONG, ENDLESS = 0.05, 600, 2**62


def timing_out():
    return pytest.raises(graphkiln.ResourceError, match="passed its timeout")


def with_a_late_rank(late, run):
    """It misses two runs, and gives no timeout of its own."""
    if WORLD.rank == late:
        WORLD.Barrier()
    for _ in range(2):
        with timing_out():
            run(None if WORLD.rank == late else SHORT)
    if WORLD.rank != late:
        WORLD.Barrier()


def late_ranks():
    source, feeds = decoder()
    expected = graphkiln.load(source).run(feeds)
    for late, strategy in enumerate(("tensor", "pipeline")):
        model = distributed.load(source, strategy)
        with_a_late_rank(late, lambda timeout, run=model.run: run(feeds, timeout=timeout))
        assert_same(model.run(feeds, timeout=LONG), expected)
        with pytest.raises(graphkiln.InputError, match="timeout must be"):
            model.run(feeds, timeout=-1 if model.rank == 1 else None)
    state = {"present_k": "past_k", "present_v": "past_v"}
    divided, alone = distributed.load(source).session(state), graphkiln.load(source).session(state)
    for step in (feeds, {"ids": feeds["ids"]}):
        with_a_late_rank(1, lambda timeout, step=step: divided.run(step, timeout))
        assert_same(divided.run(step), alone.run(step))
    total = graphkiln.load(build("g (int64[1] x) => (y) { y = AllReduceSum(x) }"))
    with_a_late_rank(1, lambda timeout: total.run({"x": [7]}, timeout=timeout))
    assert total.run({"x": [1]})["y"] == WORLD.size


def looping():
    """The Loop lies between products, whose results are too large for MPI to buffer."""
    text = """g (float[4096, 64] x, int64 n) => (y) { a = MatMul(x, u)  b = MatMul(a, v)
        c = Loop<body = f (int64 i, bool go, s) => (go, t) { t = Neg(s) }>(n, "", b)
        d = MatMul(c, u)  y = MatMul(d, v) }"""
    return build(text, u=(64, 64), v=(64, 64))


def endless_runs():
    source = looping()
    good, endless = ({"x": noise(4096, 64) * n % 1, "n": np.array(n)} for n in (2, ENDLESS))
    expected = graphkiln.load(source).run(good)
    for strategy in ("tensor", "pipeline"):
        model = distributed.load(source, strategy)
        for timed in (range(WORLD.size), [0], [WORLD.size - 1]):
            with timing_out():
                WORLD.Barrier()
                batches = [endless, endless, endless, good]
                model.run_many(batches, timeout=4 * SHORT if model.rank in timed else None)
            for results in model.run_many([good, good]):
                assert_same(results, expected)
    with timing_out():  # which leaves messages under way at the exit
        model.run_many(batches, timeout=4 * SHORT)


def recoverable():
    late_ranks()
    endless_runs()


def fatal(how):
    rank = distributed.init_comm()
    send = "g (float[n] x) => (y) { y = Send<source = 0, destination = 1>(x) }"
    take = "g () => (y) { y = Recv<source = 1, destination = 0, shape = [2], dataType = 1>() }"
    model = distributed.load(looping())

    def stalling():
        threading.Event().wait()
        yield

    if rank == 0 and how == "waits_in_recv":
        graphkiln.load(build(take)).run({}, timeout=SHORT)
    if rank == 0 and how == "waits_in_send":
        graphkiln.load(build(send)).run({"x": noise(1 << 22)}, timeout=SHORT)
    if rank == 0 and how == "never_returns":
        waiting.GRACE = 0.1
        model.run_many(stalling(), timeout=SHORT)
    if rank == 0 and how == "is_interrupted":
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 10 * SHORT)
        with contextlib.suppress(KeyboardInterrupt):
            model.run_many(stalling())
        model.run({})
    WORLD.Barrier()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
