"""One model on several processes, over MPI. Every rank makes the same calls, in the same order."""

from graphkiln.distributed.job import init_comm
from graphkiln.distributed.loading import load
from graphkiln.distributed.model import DistributedModel
from graphkiln.distributed.shards import shard

__all__ = ["DistributedModel", "init_comm", "load", "shard"]
