"""The collective operators' transport. The core calls `perform` with views of its own buffers."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphkiln._base import convert
from graphkiln.distributed import waiting
from graphkiln.distributed.job import FAREWELL, Job, joined
from graphkiln.errors import ModelError, ResourceError

Array: TypeAlias = NDArray[Any]

_REDUCTIONS = {"Sum": "SUM", "Avg": "SUM", "Prod": "PROD", "Min": "MIN", "Max": "MAX"}


def perform(kind: str, given: Array, results: list[Array], source: int, destination: int) -> int:
    """Fills `results` and returns the number of ranks. A Broadcast's root is `source`."""
    job = joined()
    if max(source, destination) >= job.size:
        raise ModelError(f"{kind} names rank {max(source, destination)} in a job of {job.size}")
    if kind == "Send":
        if job.rank == source:
            _send(job, given, destination)
    elif kind == "Recv":
        if job.rank == destination:
            _receive(job, results[0], source)
        else:
            _bytes(results[0]).fill(0)
    else:
        shapes = [result.shape for result in results]
        with job.together(f"{kind} of {given.dtype.str} {shapes} with root {source}"):
            if kind == "AllGather":
                _check_parts(job, given, results)
        if kind == "AllGather":
            # The results lie apart in the arena, so MPI's own Allgather would need a copy.
            for root, result in enumerate(results):
                _broadcast(job, given, result, root)
        elif kind == "Broadcast":
            _broadcast(job, given, results[0], source)
        else:
            reduction = getattr(job.mpi, _REDUCTIONS[kind.removeprefix("AllReduce")])
            job.comm.Allreduce(given, results[0], reduction)
    return job.size


def _bytes(array: Array) -> Array:
    """MPI knows nothing of float16 and the smaller types."""
    return array.reshape(-1).view(np.uint8)


def _broadcast(job: Job, given: Array, result: Array, root: int) -> None:
    if job.rank == root:
        result[...] = given
    job.comm.Bcast(_bytes(result), root)


def _check_parts(job: Job, given: Array, results: list[Array]) -> None:
    if len(results) != job.size:
        raise ModelError(f"AllGather has {len(results)} outputs in a job of {job.size}")
    if given.shape != results[job.rank].shape:
        raise ModelError(f"AllGather is given {given.shape}, not {results[job.rank].shape}")


def _tag(array: Array) -> int:
    return FAREWELL + convert.type_code(array.dtype)


def _send(job: Job, given: Array, destination: int) -> None:
    request = job.comm.Isend(_bytes(given), destination, _tag(given))

    def has_gone() -> bool:
        if job.comm.Iprobe(destination, FAREWELL) and not request.Test():
            raise ResourceError(f"rank {destination} has left, and will not take what Send has")
        return bool(request.Test())

    try:
        waiting.until(has_gone)
    except BaseException as error:
        # A send cannot be taken back, and an error would free its buffer under it.
        job.abort(f"{type(error).__name__}: {error}")


def _receive(job: Job, result: Array, source: int) -> None:
    status = job.mpi.Status()
    waiting.until(lambda: job.comm.Iprobe(source, job.mpi.ANY_TAG, status))
    if status.tag == FAREWELL:
        raise ResourceError(f"rank {source} has left the job")
    if (status.count, status.tag) != (result.nbytes, _tag(result)):
        job.comm.Recv(bytearray(status.count), source, status.tag)
        raise ModelError(
            f"Recv takes {result.nbytes} bytes of {result.dtype}, but rank {source} sent "
            f"{status.count} of {convert.numpy_type(status.tag - FAREWELL)}"
        )
    job.comm.Recv(_bytes(result), source, status.tag)
