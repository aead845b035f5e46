"""A model that the ranks of a job run together."""

import abc
import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeAlias

import numpy as np

from graphkiln import _values
from graphkiln._names import check_known, in_order, quoted, several
from graphkiln.distributed.job import Job
from graphkiln.distributed.plan import Cut, Plan
from graphkiln.errors import InputError, ModelError, UnsupportedError
from graphkiln.model import Model, Placement, ValueSpec

Feeds: TypeAlias = Mapping[str, Any]
Results: TypeAlias = dict[str, Any]

_MOST_COMPARED = 1 << 18  # elements of an input; reading a whole cache costs as much as a run
_serial_numbers = itertools.count(1)


def _fingerprint(value: Any) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, list | tuple | Mapping):
        items = value.items() if isinstance(value, Mapping) else value
        checksum = zlib.crc32(" ".join(map(_fingerprint, items)).encode())
        return f"a {type(value).__name__} of {len(value)} with checksum {checksum:08x}"
    array = _values.as_array(value)
    sample = array.reshape(-1)[:: array.size // _MOST_COMPARED | 1]
    data = repr(sample.tolist()).encode() if array.dtype.kind in "OT" else sample.tobytes()
    return f"{array.dtype} {array.shape} with checksum {zlib.crc32(data):08x}"


class DistributedModel(abc.ABC):
    """From `graphkiln.distributed.load`. Every rank gives the same inputs, and gets the results."""

    def __init__(self, job: Job, plan: Plan, local: Model) -> None:
        self._job, self._plan, self._local = job, plan, local
        self._name = f"model {next(_serial_numbers)}"
        job.agree("\n".join([self._name, *(f"{k} {v}" for k, v in plan._asdict().items())]))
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

    def run(self, feeds: Feeds, outputs: Iterable[str] | None = None) -> Results:
        """Like `Model.run`. Outputs that are not asked for do not travel."""
        return self.run_many([feeds], outputs)[0]

    def run_many(
        self, batches: Iterable[Feeds], outputs: Iterable[str] | None = None
    ) -> list[Results]:
        """Runs micro-batches, which the stages of a pipeline work on at the same time."""
        return self._run(self._local.run, batches, outputs)

    def session(self, state: Mapping[str, str]) -> "DistributedSession":
        """Like `Model.session`. Each rank keeps its own part of the state, which never travels."""
        with self._job.together(f"a session of {self._name} with {state}"):
            if self._plan.strategy != "tensor":
                raise UnsupportedError("a pipeline has no sessions: feed its state to each run")
            in_order("output", state, self._plan.outputs)
            check_known("input", state.values(), self._plan.inputs)
            local_state = {output: self._fed_by(output, name) for output, name in state.items()}
            return DistributedSession(self, local_state)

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
        run_share: Callable[[Feeds], Results],
        batches: Iterable[Feeds],
        outputs: Iterable[str] | None,
    ) -> list[Results]:
        with self._job.together("the end of a run"):
            batches = list(several(batches, Mapping))
            names = list(several(self._plan.outputs if outputs is None else outputs))
            check_known("output", names, self._plan.outputs)
            lines = [f"{len(batches)} run(s) of {self._name} for {names}"]
            self._job.agree("\n".join(itertools.chain(lines, *map(self._describe, batches))))
            results = self._compute(run_share, batches, names)
        return [{name: result[name] for name in names} for result in results]

    def _describe(self, feeds: Feeds) -> list[str]:
        """Ranks that were given different inputs would compute nonsense, so they compare these."""
        in_order("input", feeds, self._plan.inputs)  # which checks the names
        lines = []
        for name, value in feeds.items():
            try:
                lines.append(f"input {quoted(name)} as {_fingerprint(value)}")
            except (TypeError, ValueError, BufferError, RuntimeError) as error:
                raise InputError(f"input {quoted(name)}: {error}") from None
        return sorted(lines)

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

    def __init__(self, model: DistributedModel, state: Mapping[str, str]) -> None:
        self._model, self._local = model, model._local.session(state)
        self._results = [name for name in model.outputs if name not in state]

    def run(self, feeds: Feeds) -> Results:
        """Like `Session.run`."""
        return self._model._run(self._local.run, [feeds], self._results)[0]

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
                share[cut.name] = self._part(name, _values.as_array(value), cut)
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
        objects, taken, results = self._job.objects, self._local.inputs.keys(), []
        failure: Exception | None = None
        # One message is left under way, so that a stage's hiccup stalls no other.
        sending: Any = None
        for feeds in batches:
            # None stands for a failure. Every message is still passed on, so that nobody waits.
            edges = objects.recv(source=self.rank - 1) if self.rank > 0 else {}
            made = None
            if edges is not None and failure is None:
                try:
                    made = run_share({**feeds, **{x: edges[x] for x in edges.keys() & taken}})
                except Exception as error:
                    failure = error
            if made is not None:
                results.append({name: made[name] for name in names if name in made})
                made = {name: made[name] for name in made if name not in self._plan.outputs}
            if self.rank + 1 < self.ranks:
                earlier, sending = sending, objects.isend(made, self.rank + 1)
                if earlier is not None:
                    earlier.wait()
        if sending is not None:
            sending.wait()
        if failure is not None:
            raise failure
        self._job.agree("the gathering of outputs")
        shares = zip(*objects.allgather(results), strict=True)
        return [{name: x for part in parts for name, x in part.items()} for parts in shares]
