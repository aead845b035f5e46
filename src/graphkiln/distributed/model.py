"""A model that the ranks of a job run together."""

import abc
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeAlias

import numpy as np

from graphkiln import ValueSpec
from graphkiln._base import convert
from graphkiln._base.names import check_known, in_order, quoted, several
from graphkiln._engine import guards
from graphkiln._engine.inputs import conformed
from graphkiln.distributed.checksums import fingerprint
from graphkiln.distributed.job import Job
from graphkiln.distributed.plan import Cut, Plan
from graphkiln.errors import InputError, ModelError, UnsupportedError
from graphkiln.model import Model, Placement
from graphkiln.session import Session, usual_pairs

Feeds: TypeAlias = Mapping[str, Any]
Results: TypeAlias = dict[str, Any]

_serial_numbers = itertools.count(1)


def _describe(feeds: Feeds) -> list[str]:
    """Ranks that were given different inputs would compute nonsense, so they compare these."""
    lines = []
    for name, value in feeds.items():
        try:
            lines.append(f"input {quoted(name)} as {fingerprint(value)}")
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise InputError(f"input {quoted(name)}: {error}") from None
    return sorted(lines)


class DistributedModel(abc.ABC):
    """From `graphkiln.distributed.load`. Every rank gives the same inputs, and gets the results."""

    def __init__(self, job: Job, plan: Plan, local: Model) -> None:
        self._job, self._plan, self._local = job, plan, local
        self._name = f"model {next(_serial_numbers)}"
        self._sessions = itertools.count(1)
        lines = [self._name, f"nodes and weights with checksum {plan.checksum}"]
        job.agree("\n".join([*lines, *(f"{k} {v}" for k, v in plan._asdict().items())]))
        shares = job.objects.allgather(set(local.outputs))
        made = set.intersection(*shares) if plan.strategy == "tensor" else set.union(*shares)
        if absent := [name for name in plan.outputs if name not in made]:
            raise ModelError(
                f"the ranks' files lack the output {quoted(absent[0])}, which the manifest lists: "
                "they are not of one shard set"
            )

    @property
    def rank(self) -> int:
        return self._job.rank

    @property
    def ranks(self) -> int:
        return self._job.size

    @property
    def inputs(self) -> dict[str, ValueSpec]:
        """The whole model's inputs by name, in the graph's order."""
        return {name: port.spec for name, port in self._plan.inputs.items()}

    @property
    def outputs(self) -> dict[str, ValueSpec]:
        """The whole model's outputs by name, in the graph's order."""
        return {name: port.spec for name, port in self._plan.outputs.items()}

    @property
    def placement(self) -> list[Placement]:
        """`Model.placement` of this rank's share."""
        return self._local.placement

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, timeout: float | None = None
    ) -> Results:
        """Like `Model.run`. Outputs that are not asked for do not travel.

        After `timeout` seconds the run stops on all ranks with a `ResourceError`.
        """
        return self.run_many([feeds], outputs, timeout)[0]

    def run_many(
        self,
        batches: Iterable[Feeds],
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> list[Results]:
        """Runs micro-batches, which the stages of a pipeline work on at the same time.

        `timeout` is for all of them together.
        """
        with self._job.running(), guards.time_limit(timeout):
            return self._run(self._name, self._local.run, batches, outputs)

    def session(self, state: Mapping[str, str] | None = None) -> "DistributedSession":
        """Like `Model.session`. Each rank keeps its own part of the state, which never travels."""
        name = f"session {next(self._sessions)} of {self._name}"
        with self._job.together(f"{name} with {state}"):
            if self._plan.strategy != "tensor":
                raise UnsupportedError("a pipeline has no sessions: feed its state to each run")
            pairs = usual_pairs(self._plan.inputs, self._plan.outputs) if state is None else state
            in_order("output", pairs, self._plan.outputs)
            check_known("input", pairs.values(), self._plan.inputs)
            local_pairs = {output: self._fed_by(output, fed) for output, fed in pairs.items()}
            local = Session(self._local._executable, local_pairs, is_usual=state is None)
            return DistributedSession(self, local, pairs, name)

    def _fed_by(self, output: str, name: str) -> str:
        """This rank's name for an input that is state."""
        gives, takes = self._plan.cut_outputs.get(output), self._plan.cut_inputs.get(name)
        if (gives and gives[1:]) != (takes and takes[1:]):
            raise UnsupportedError(
                f"output {quoted(output)} and input {quoted(name)} are not divided alike: "
                "feed it to each run"
            )
        return takes.name if takes else name

    def _run(
        self,
        runner: str,
        run_share: Callable[[Feeds], Results],
        batches: Iterable[Feeds],
        outputs: Iterable[str] | None,
    ) -> list[Results]:
        batches = [self._with_arrays(feeds) for feeds in several(batches, Mapping)]
        names = list(several(self._plan.outputs if outputs is None else outputs))
        check_known("output", names, self._plan.outputs)
        lines = [f"{len(batches)} run(s) of {runner} for {names}"]
        self._job.agree("\n".join(itertools.chain(lines, *map(_describe, batches))))
        with guards.time_limit(self._job.shortest_timeout):
            results = self._compute(run_share, batches, names)
        return [{name: result[name] for name in names} for result in results]

    def _with_arrays(self, feeds: Feeds) -> Feeds:
        """Lists of numbers become arrays, which are quick to compare and can be cut."""
        in_order("input", feeds, self._plan.inputs)  # which checks the names
        result = dict(feeds)
        for name, value in feeds.items():
            if isinstance(value, list | tuple):
                dtype, _, kind, _ = self._plan.inputs[name].spec
                if dtype is not None and kind != "map":
                    result[name] = conformed(name, value, dtype, kind == "sequence")
        return result

    @abc.abstractmethod
    def _compute(
        self, run_share: Callable[[Feeds], Results], batches: list[Feeds], names: list[str]
    ) -> list[Results]: ...

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a divided model cannot be pickled: it belongs to its MPI job")

    def __repr__(self) -> str:
        return f"<graphkiln {self._plan.strategy}-parallel model, rank {self.rank} of {self.ranks}>"


class DistributedSession:
    """From `DistributedModel.session`."""

    def __init__(
        self, model: DistributedModel, local: Session, state: Mapping[str, str], name: str
    ) -> None:
        self._model, self._local, self._name = model, local, name
        self._results = [output for output in model.outputs if output not in state]

    def run(self, feeds: Feeds, timeout: float | None = None) -> Results:
        """Like `Session.run`. If it fails after a rank has done its share, `reset` must follow."""
        local = self._local
        with local._shared_step(), self._model._job.running(), guards.time_limit(timeout):
            local._expect_in_step()
            runner = f"{self._name} after {local._steps} steps, at length {local.length}"
            return self._model._run(runner, local.run, [feeds], self._results)[0]

    @property
    def length(self) -> int:
        """How many positions the caches have seen. Zero if no state is a cache."""
        return self._local.length

    def truncate(self, length: int) -> None:
        """Like `Session.truncate`. Every rank must cut its caches to the same length."""
        self._local.truncate(length)

    def reset(self) -> None:
        """Drops the state, so that the next run starts a new sequence."""
        self._local.reset()


class TensorModel(DistributedModel):
    def _compute(
        self, run_share: Callable[[Feeds], Results], batches: list[Feeds], names: list[str]
    ) -> list[Results]:
        results = [run_share(self._share_of(feeds)) for feeds in batches]
        cuts = {name: cut for name, cut in self._plan.cut_outputs.items() if name in names}
        if cuts:
            self._job.agree("the gathering of outputs")
            parts = self._job.objects.allgather([[x[name] for name in cuts] for x in results])
            for result, *shares in zip(results, *parts, strict=True):
                for (name, cut), *pieces in zip(cuts.items(), *shares, strict=True):
                    result[name] = np.concatenate(pieces, cut.axis)
        return results

    def _share_of(self, feeds: Feeds) -> Feeds:
        share = dict(feeds)
        for name, cut in self._plan.cut_inputs.items():
            if (value := share.pop(name, None)) is not None:
                share[cut.name] = self._part(name, convert.as_array(value), cut)
        return share

    def _part(self, name: str, array: Any, cut: Cut) -> Any:
        if array.shape[cut.axis : cut.axis + 1] != cut.bounds[-1:]:
            takes = self._plan.inputs[name].shape
            raise InputError(
                f"input {quoted(name)} has shape {array.shape}, but the model takes {takes}"
            )
        return array[(slice(None),) * cut.axis + (slice(*cut.bounds[self.rank : self.rank + 2]),)]


class PipelineModel(DistributedModel):
    def _compute(
        self, run_share: Callable[[Feeds], Results], batches: list[Feeds], names: list[str]
    ) -> list[Results]:
        relay, taken, results = self._job.relay, self._local.inputs.keys(), []
        is_first, is_last = self.rank == 0, self.rank + 1 == self.ranks
        failure: Exception | None = None
        for feeds in batches:
            # None stands for a failure. Every message is still passed on, so that nobody waits.
            made = None
            try:
                edges = {} if is_first else relay.receive()
                if edges is not None and failure is None:
                    made = run_share({**feeds, **{x: edges[x] for x in edges.keys() & taken}})
                    results.append({name: made[name] for name in names if name in made})
                    made = {name: made[name] for name in made if name not in self._plan.outputs}
                    # One message is left under way, so that a stage's hiccup stalls no other.
                    relay.flush()
            except Exception as error:
                failure = failure or error
            if not is_last:
                relay.send(made)
        if failure is not None:
            raise failure
        self._job.agree("the gathering of outputs")
        shares = zip(*self._job.objects.allgather(results), strict=True)
        return [{name: x for part in parts for name, x in part.items()} for parts in shares]
