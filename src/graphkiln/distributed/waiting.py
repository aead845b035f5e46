"""How long a rank waits for the others."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from graphkiln._engine import guards
from graphkiln.errors import ResourceError

T = TypeVar("T")

# Seconds that a rank gets after its timeout, for an exchange or a kernel that it cannot leave.
GRACE = 60.0


class Deadline(NamedTuple):
    time: float
    seconds: float

    def error(self) -> ResourceError:
        return ResourceError(f"the run passed its timeout of {self.seconds:g} s")


deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


@contextlib.contextmanager
def timed(abort: Callable[[str], object] | None) -> Iterator[None]:
    """A time limit that starts in the block bounds all waits until the block's end.

    `abort` ends the job if the block outlasts the grace. Without it, limits are not the job's.
    """
    with contextlib.ExitStack() as stack:

        def start(seconds: float) -> None:
            limit, earlier = Deadline(time.monotonic() + seconds, seconds), deadline.get()
            if abort is None or (earlier and earlier <= limit):
                return
            stack.callback(deadline.reset, deadline.set(limit))
            reason = f"it is stuck {GRACE:g} s after its timeout"
            watchdog = threading.Timer(min(seconds + GRACE, threading.TIMEOUT_MAX), abort, [reason])
            watchdog.daemon = True
            stack.callback(watchdog.cancel)
            watchdog.start()

        stack.callback(guards.on_time_limit.reset, guards.on_time_limit.set(start))
        yield


def until(poll: Callable[[], T | None]) -> T:
    """The first true result of `poll`. It raises `ResourceError` at the deadline."""
    limit = deadline.get()
    while not (result := poll()):
        if limit is not None and time.monotonic() > limit.time:
            raise limit.error()
        os.sched_yield()  # Ranks may share a core.
    return result
