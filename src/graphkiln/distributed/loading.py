"""From any source to this rank's share of a running model."""

import os
from collections.abc import Iterable

from graphkiln import loading
from graphkiln._engine.options import check_precision
from graphkiln.distributed import shards
from graphkiln.distributed.job import join
from graphkiln.distributed.model import DistributedModel, PipelineModel, TensorModel
from graphkiln.distributed.plan import Strategy
from graphkiln.errors import InputError


def load(
    source: loading.Source,
    strategy: Strategy | None = None,
    device: str = "cpu",
    threads: int | None = None,
    optimize: bool = True,
    fallback: str | None = None,
    *,
    disable: Iterable[str] = (),
    precision: str | None = None,
) -> DistributedModel:
    """Loads this rank's share of a model. Every rank of the job must call it.

    `source` is anything that `graphkiln.load` takes, or the folder of a shard set. `strategy` is
    "tensor" or "pipeline", and defaults to the shard set's own, or else to "tensor". `threads`
    defaults to this rank's share of its host's cores. A `device` with no index is the one at this
    rank's place on its host.
    """
    job = join()
    with job.together("load"):
        if strategy is not None:
            shards.check_strategy(strategy)
        threads = job.cores if threads is None else threads
        loading.check_options(threads, fallback)
        check_precision(precision, optimize, device)
        options = device, threads, optimize, fallback
        if isinstance(source, str | os.PathLike) and os.path.isdir(source):
            plan = shards.read_plan(source)
            if plan.ranks != job.size or strategy not in (None, plan.strategy):
                raise InputError(
                    f'"{source}" is a {plan.strategy} shard set for {plan.ranks} ranks, but this '
                    f"is a {strategy or plan.strategy} job of {job.size}"
                )
            shards.check_files(plan, source, job.rank)
            path = shards.rank_file(source, job.rank)
            local = loading.load(path, *options, disable=disable, precision=precision)
            shards.check_share(local, plan, source, job.rank)
        else:
            with shards.share(source, strategy or "tensor", job.rank, job.size) as (graph, plan):
                local = loading.from_graph(graph, *options, disable, precision)
    return (TensorModel if plan.strategy == "tensor" else PipelineModel)(job, plan, local)
