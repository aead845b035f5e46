"""What may enclose a run: a time limit, and the MPI job once this process has joined one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

import numpy as np

from graphkiln import _core
from graphkiln._engine.executable import Executable
from graphkiln.errors import InputError

lockstep: Callable[[Executable], AbstractContextManager[None]] | None = None
rank_on_host = 0  # chooses among the devices of a kind
# Tells the job of a time limit, which must also end its waits for other ranks.
on_time_limit: ContextVar[Callable[[float], None] | None] = ContextVar("limit", default=None)


def in_step(executable: Executable) -> AbstractContextManager[None]:
    return nullcontext() if lockstep is None else lockstep(executable)


def time_limit(seconds: object) -> AbstractContextManager[None]:
    if seconds is None:
        return nullcontext()
    if not (isinstance(seconds, int | float | np.integer | np.floating) and 0 < seconds < 2**63):
        raise InputError(f"timeout must be a number of seconds, not {seconds!r}")
    if announce := on_time_limit.get():
        announce(float(seconds))
    return _core.TimeLimit(float(seconds))
