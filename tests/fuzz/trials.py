"""Tries models in a process whose memory and time are capped."""

import contextlib
import functools
import math
import multiprocessing
import os
import re
import resource
import signal
import tempfile
import traceback
from pathlib import Path

import numpy as np

import graphkiln

MEMORY_LIMIT = 16 << 20  # what a model is told
MEMORY_CAP = 1 << 30  # what the process can get
TIMEOUT = 0.2
CPU_SECONDS = 5  # unlike the clock's, these do not depend on the machine's load
# AddressSanitizer never frees the stack frames that an exception skips. Once its store of them is
# full, it searches all of it in every call, and no longer sees a use after return.
CALLS_PER_CHILD = 1000
# An allocation that memory_limit did not see, and a write outside a buffer.
FAULTS = re.compile("out of memory|cannot allocate|the kernel .* wrote")


def cap_memory():
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + MEMORY_CAP, hard))


def cap_time():
    """From now. SIGPROF then ends the process."""
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)


@contextlib.contextmanager
def refusals_allowed():
    try:
        yield
    except graphkiln.Error as error:
        if isinstance(error, graphkiln.ResourceError) and FAULTS.search(str(error)):
            raise


def _value(spec, size):
    if spec.kind == "map":
        return {1: 0.5, 2: 1.5} if size % 2 else {"a": 0.5, "b": 1.5}
    shape = [n if isinstance(n, int) else size for n in spec.shape or ()]
    if math.prod(max(n, 1) for n in shape) > 100_000 or spec.dtype is None:
        return None
    array = np.full(shape, "a" if spec.dtype.hasobject else 1, spec.dtype)
    return [array] * size if spec.kind == "sequence" else array


def exercise(source, optimize, **options):
    """Returns whether the model ran. Raises if it met with anything but a proper refusal."""
    ran = False
    with refusals_allowed():
        model = graphkiln.load(
            source, threads=1, optimize=optimize, memory_limit=MEMORY_LIMIT, **options
        )
        inputs = model.inputs.items()
        with refusals_allowed():
            needed = {n: _value(s, 2) for n, s in inputs if not s.optional or s.kind != "tensor"}
            model.run(needed, timeout=TIMEOUT)
            ran = True
        # Other shapes make it bind again.
        if free := {n: _value(s, 3) for n, s in inputs if s.shape and None in s.shape}:
            model.run(needed | free, timeout=TIMEOUT)
    return ran


def _work(task, numbers, current, successes, log):
    os.dup2(log.fileno(), 2)
    cap_memory()
    for current.value in numbers:
        cap_time()
        try:
            successes.value += bool(task(current.value))
        except BaseException:
            os.write(2, traceback.format_exc().encode())
            os._exit(1)


def isolated(task, numbers):
    """Calls `task` on a range in child processes.

    Returns how many calls gave a true value, and a report by number for each that raised or died.
    """
    context, reports = multiprocessing.get_context("fork"), {}
    current, successes = context.RawValue("q"), context.RawValue("q")
    while numbers:
        with tempfile.TemporaryFile() as log:
            current.value = numbers[0]
            share = numbers[:CALLS_PER_CHILD]
            child = context.Process(target=_work, args=(task, share, current, successes, log))
            child.start()
            child.join()
            if child.exitcode != 0:
                log.seek(0)
                cause = signal.strsignal(-child.exitcode) if child.exitcode < 0 else "Failed"
                reports[current.value] = f"{cause}\n{log.read().decode(errors='replace')}"
        numbers = numbers[numbers.index(current.value) + 1 :]
    return successes.value, reports


def capped(test):
    """Makes a test run in a child process, under the caps."""

    @functools.wraps(test)
    def run(**arguments):
        _, reports = isolated(lambda _: test(**arguments), range(1))
        assert not reports, reports[0]

    return run
