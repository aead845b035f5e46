"""The processes of an MPI job, and how they stay in step or fail together.

A roll call comes before every exchange. A rank that has failed or is exiting answers the next one
with that news, so the others raise an error where they would have waited forever. A rank that has
a timeout waits no longer than that.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from graphkiln import _core, errors
from graphkiln._engine import guards
from graphkiln._engine.executable import Executable
from graphkiln.distributed import waiting
from graphkiln.distributed.graphs import collectives_of
from graphkiln.distributed.relay import Relay
from graphkiln.distributed.roll_call import RollCall
from graphkiln.errors import Error, InputError, ResourceError

# The tag of the message that an exiting rank leaves for those that Send to it or Recv from it.
FAREWELL = 1
_EXITING = "exiting"


class _Answer(NamedTuple):
    step: str
    error_type: str = ""
    message: str = ""


class Job:
    """This process's place in the job."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
            from mpi4py.util import pkl5
        except (ImportError, RuntimeError) as error:
            message = f"MPI does not load ({error}); install it with: pip install 'graphkiln[mpi]'"
            raise ResourceError(message) from error
        self.mpi: Any = MPI
        self.comm: Any = MPI.COMM_WORLD.Dup()  # the caller's own messages stay apart
        # Carries Python objects, and the arrays in them without a copy.
        self.objects: Any = pkl5.Intracomm(MPI.COMM_WORLD.Dup())
        self.relay = Relay(self.objects)
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        host = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.cores = _share_of_cores(host)
        guards.rank_on_host = host.rank
        host.Free()
        self._lock = threading.RLock()
        self._shared: BaseException | None = None  # the last error that all ranks know of
        self._votes = RollCall(MPI)
        self._interruption = ""  # what has left this rank out of step for good
        self._depth = 0  # of `together` blocks
        self._collectives = weakref.WeakKeyDictionary[Executable, set[str]]()
        if self.size > 1:
            guards.lockstep = self._running
            atexit.register(self._leave)
            self._report_uncaught, sys.excepthook = sys.excepthook, self._end_on_uncaught

    @property
    def shortest_timeout(self) -> float | None:
        """Of any rank, when they last agreed."""
        return self._votes.shortest_timeout

    def agree(self, step: str) -> None:
        """Returns once every rank is at this step. Otherwise it raises on all of them."""
        if error := self._roll_call(_Answer(step)):
            self._shared = error
            raise error

    @contextlib.contextmanager
    def together(self, step: str) -> Iterator[None]:
        """Makes an error in the block, on any rank, an error on every rank."""
        with self._lock:
            self._depth += 1
            try:
                yield
            except Exception as error:
                if error is not self._shared:
                    self._roll_call(_Answer(step, type(error).__name__, str(error)))
                    self._shared = error
                raise
            except BaseException as interruption:
                self._interruption = type(interruption).__name__
                raise
            finally:
                self._depth -= 1
            self.agree(step)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The same for a run. A time limit that starts in the block ends its waits too."""
        with waiting.timed(self.abort), self.together("the end of a run"):
            yield

    @contextlib.contextmanager
    def _running(self, executable: Executable) -> Iterator[None]:
        """A rank that left a run alone would exchange its next run's data with the others' last."""
        if (kinds := self._collectives.get(executable)) is None:
            kinds = self._collectives[executable] = collectives_of(executable.core.graph())
        if not kinds:
            with waiting.timed(None):
                yield
        elif kinds & {"Send", "Recv"}:
            # The others may be in no run at all, or wait where no roll call reaches them.
            try:
                with waiting.timed(self.abort):
                    yield
            except BaseException as error:
                self.abort(f"a run with Send or Recv failed: {type(error).__name__}: {error}")
        else:
            with self._lock, contextlib.nullcontext() if self._depth else self.running():
                yield

    def abort(self, reason: str) -> NoReturn:
        """Ends every process of the job."""
        print(f"graphkiln: rank {self.rank} ends the job: {reason}", file=sys.stderr, flush=True)
        time.sleep(0.5)  # mpiexec drops whatever output it has not yet passed on.
        self.mpi.COMM_WORLD.Abort(1)
        raise SystemExit(1)

    def _roll_call(self, answer: _Answer) -> Error | None:
        """Nothing if every rank gives the same answer, and it is no error."""
        if self._interruption and self.size > 1:
            self.abort(f"{self._interruption} took it out of step with the others")
        key = zlib.crc32(answer.step.encode(errors="replace"))
        try:
            if self._votes.is_unanimous(key, failed=bool(answer.error_type)):
                return None
            return _explain(self.comm.allgather(answer))
        except ResourceError as timeout:
            return timeout
        except BaseException as interruption:
            self._interruption = type(interruption).__name__
            raise

    def _end_on_uncaught(self, kind: type[BaseException], *details: Any) -> None:
        self._report_uncaught(kind, *details)
        if not self.mpi.Is_finalized():
            self.abort(f"uncaught {kind.__name__}")

    def _leave(self) -> None:
        if self.mpi.Is_finalized():
            return
        others = [rank for rank in range(self.size) if rank != self.rank]
        farewells = [self.comm.Isend(b"", rank, FAREWELL) for rank in others]
        while self._roll_call(_Answer(_EXITING)):
            pass
        self._votes.close()
        self.relay.close()
        farewells += [self.comm.Irecv(bytearray(), rank, FAREWELL) for rank in others]
        self.mpi.Request.Waitall(farewells)


def _share_of_cores(host: Any) -> int:
    mine = os.sched_getaffinity(0)
    rivals = sum(not mine.isdisjoint(theirs) for theirs in host.allgather(mine))
    return max(1, _core.available_cores() // rivals)


def _explain(answers: list[_Answer]) -> Error:
    for rank, (_, name, message) in enumerate(answers):
        if name:
            kind = getattr(errors, name, None)
            text = f"rank {rank}: {message}" if kind else f"rank {rank}: {name}: {message}"
            return (kind or Error)(text)
    steps = [answer.step for answer in answers]
    if _EXITING in steps:
        return ResourceError(f"rank {steps.index(_EXITING)} has left the job")
    other = next(rank for rank, step in enumerate(steps) if step != steps[0])
    # Descriptions of many inputs are long, and only the first difference matters.
    pairs = zip([*steps[0].split("\n"), "no more"], [*steps[other].split("\n"), "no more"])  # noqa: B905
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    return InputError(f"the ranks are out of step: rank 0 has {ours}, rank {other} has {theirs}")


_job: Job | None = None


def join() -> Job:
    """Starts MPI if this is the first call. Every rank must call it."""
    global _job
    _job = _job or Job()
    return _job


def joined() -> Job:
    if _job is None:
        raise InputError(
            "the model exchanges data between processes: "
            "start them with mpiexec, and call graphkiln.distributed.init_comm() first"
        )
    return _job


def init_comm(name: str = "", world_size: int | None = None, rank: int | None = None) -> int:
    """Joins the job, for models that already hold collective operators. Returns this rank.

    The arguments are InfiniTensor's. mpiexec decides the size and the ranks, so they are only
    checked, and `name` has no use.
    """
    job = join()
    with job.together("init_comm"):
        if world_size not in (None, job.size):
            raise InputError(
                f"world_size is {world_size}, but the job has {job.size}: "
                f"start it with mpiexec -n {world_size}"
            )
        if rank not in (None, job.rank):
            raise InputError(f"rank is {rank}, but mpiexec made this process rank {job.rank}")
    return job.rank
