"""Divides a model among ranks, and keeps the shares in a folder: a shard set."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

from graphkiln._base.files import DAMAGED_JSON, checked_path, replacing
from graphkiln._base.names import quoted
from graphkiln._core import Access, Graph
from graphkiln._engine.compiler import Compiler
from graphkiln._engine.options import LoadOptions
from graphkiln.distributed import checksums, pipeline, tensor
from graphkiln.distributed.graphs import outline, size_in_bytes
from graphkiln.distributed.plan import Cut, Plan, Port, Strategy, ports
from graphkiln.errors import InputError, ModelError, ResourceError, UnsupportedError
from graphkiln.export import standard
from graphkiln.export.writer import weights
from graphkiln.loading import Source, opened_source
from graphkiln.model import Model

FORMAT = 1
MANIFEST = "shards.json"


class Load(NamedTuple):
    """What one rank holds, and what it hands to MPI in a run in which every free size is 1."""

    weight_bytes: int
    exchanges: int
    traffic_bytes: int


def check_strategy(strategy: object) -> None:
    if strategy not in get_args(Strategy):
        raise InputError(f'strategy must be "tensor" or "pipeline", not {strategy!r}')


def _check_ranks(ranks: object) -> None:
    if type(ranks) is not int or ranks < 1:
        raise InputError(f"ranks must be a positive whole number, not {ranks!r}")


@contextlib.contextmanager
def share(
    source: Source, strategy: Strategy, rank: int, ranks: int
) -> Iterator[tuple[Graph, Plan]]:
    """One rank's graph. Its weights are mapped, since the whole model may not fit in memory.

    The block must copy those that it keeps.
    """
    with opened_source(source, Access.BORROW) as contents:
        graph = Compiler.reading(contents, LoadOptions(0, optimize=True)).imported()
        if strategy != "pipeline" and ranks > 1:
            graph.decompose()  # Heads are sharded through the products that attention is made of.
        graph = outline(graph)
    try:
        plan = Plan(strategy, ranks, *ports(graph), {}, {})
        if strategy == "pipeline":
            pipeline.divide(graph, rank, ranks)
        elif ranks > 1:
            inputs, outputs = tensor.divide(graph, rank, ranks)
            plan = plan._replace(cut_inputs=inputs, cut_outputs=outputs)
        yield graph, plan
    finally:
        # A change to the file is also the cause of whatever else went wrong.
        contents.check_version()


def _load_of(graph: Graph, plan: Plan) -> Load:
    sent = [x.inputs[0] for x in graph.nodes if x.type.startswith(("AllReduce", "AllGather"))]
    for (name, *_), value in zip(graph.signature()[1], graph.outputs, strict=True):
        if plan.strategy == "pipeline" or name in plan.cut_outputs:
            sent.append(value)
    traffic = sum(size_in_bytes(value, 1) for value in sent)
    return Load(sum(array.nbytes for array in weights(graph)), len(sent), traffic)


def rank_file(folder: str | os.PathLike[str], rank: int) -> Path:
    return Path(folder, f"rank-{rank}.onnx")


def shard(
    source: Source, folder: str | os.PathLike[str], ranks: int, strategy: Strategy = "tensor"
) -> list[Load]:
    """Writes a shard set into a new folder, one rank at a time. It needs no MPI."""
    check_strategy(strategy)
    _check_ranks(ranks)
    folder = Path(checked_path(folder))
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f'cannot write "{folder}": it exists, and is not an empty folder')
        # The folder appears whole or not at all.
        with tempfile.TemporaryDirectory(prefix=".graphkiln-", dir=folder.parent) as scratch:
            draft = Path(scratch, "set")
            draft.mkdir()
            written = (_write_share(source, strategy, rank, ranks, draft) for rank in range(ranks))
            plans, names, loads = zip(*written, strict=True)
            if len({plan.checksum for plan in plans}) > 1:
                raise ModelError("the model changed while it was being divided")
            files = tuple(_checksums_of_files(draft, rank) for rank in range(ranks))
            _write_plan(plans[0]._replace(shares=names, files=files), draft)
            draft.rename(folder)
    except OSError as error:
        raise ResourceError(f'cannot write "{folder}": {error.strerror or error}') from error
    return list(loads)


def _write_share(
    source: Source, strategy: Strategy, rank: int, ranks: int, folder: Path
) -> tuple[Plan, str, Load]:
    with share(source, strategy, rank, ranks) as (graph, plan):
        graph.simplify()
        load = _load_of(graph, plan)
        # Unlike a random mark, a checksum lets each host write its own copy.
        name = f"rank {rank} of {ranks} with checksum {checksums.of_graph(graph)}"
        standard.export(graph, {"graph_name": name}, rank_file(folder, rank))
    return plan, name, load


def _checksums_of_files(folder: str | os.PathLike[str], rank: int) -> dict[str, str]:
    paths = rank_file(folder, rank), rank_file(folder, rank).with_suffix(".onnx.data")
    return {path.name: checksums.of_file(path) for path in paths if path.is_file()}


def check_files(plan: Plan, folder: str | os.PathLike[str], rank: int) -> None:
    """Compares a rank's files with the manifest's checksums, if it has them."""
    if not plan.files:
        return
    try:
        found = _checksums_of_files(folder, rank)
    except OSError as error:
        raise ModelError(f'cannot read the files of rank {rank} in "{folder}": {error}') from None
    for name, checksum in plan.files[rank].items():
        if name not in found:
            raise ModelError(f'"{folder}" lacks {quoted(name)}, which {MANIFEST} lists')
        if found[name] != checksum:
            raise ModelError(
                f'"{Path(folder, name)}" is damaged, or belongs to another rank or shard set: '
                f"it does not match its checksum in {MANIFEST}"
            )


def check_share(model: Model, plan: Plan, folder: str | os.PathLike[str], rank: int) -> None:
    """Another rank's file, or another set's, may well run, and give wrong results."""
    name = model._compiler.description().get("graph_name", "")
    if plan.shares and name != plan.shares[rank]:
        raise ModelError(
            f'"{rank_file(folder, rank)}" belongs to another rank or shard set: it holds '
            f"{quoted(name)}, but {MANIFEST} lists {quoted(plan.shares[rank])}"
        )


def _seal(fields: dict[str, Any]) -> str:
    return checksums.of_bytes(json.dumps(fields, separators=(",", ":")).encode())


def _write_plan(plan: Plan, folder: Path) -> None:
    fields = {"format": FORMAT} | {
        key: {name: entry._asdict() for name, entry in value.items()}
        if isinstance(value, dict)
        else value
        for key, value in plan._asdict().items()
    }
    with replacing(folder / MANIFEST) as file:
        file.write(json.dumps(fields | {"seal": _seal(fields)}, indent=1).encode() + b"\n")


def _port(entry: dict[str, Any]) -> Port:
    shape = None if entry["shape"] is None else tuple(entry["shape"])
    port = Port(entry["type"], entry["item"], shape, entry["optional"])
    _ = port.spec  # which fails for a type that does not exist
    return port


def _cut(entry: dict[str, Any], port: Port, ranks: int) -> Cut:
    cut = Cut(entry["name"], entry["axis"], tuple(entry["bounds"]))
    bounds = list(cut.bounds)
    fits = all(type(number) is int and number >= 0 for number in (cut.axis, *bounds))
    fits = fits and len(bounds) == ranks + 1 and bounds == sorted(bounds) and bounds[0] == 0
    if not (fits and isinstance(cut.name, str) and cut.axis < len(port.shape or ())):
        raise ValueError(f"{cut} does not fit {ranks} ranks and the shape {port.shape}")
    return cut


def read_plan(folder: str | os.PathLike[str]) -> Plan:
    path = Path(folder, MANIFEST)
    try:
        if not path.is_file():
            raise ModelError(f'"{folder}" is a folder, but not a shard set: it has no {MANIFEST}')
        fields = json.loads(path.read_bytes())
        if fields["format"] != FORMAT:
            raise UnsupportedError(
                f'"{path}" has format {fields["format"]!r}, and this Graphkiln reads {FORMAT}'
            )
        if "seal" in fields and fields.pop("seal") != _seal(fields):
            raise ValueError("it is damaged: it does not match its seal")
        check_strategy(fields["strategy"])
        _check_ranks(ranks := fields["ranks"])
        inputs, outputs = (
            {name: _port(entry) for name, entry in fields[key].items()}
            for key in ("inputs", "outputs")
        )
        cut_inputs, cut_outputs = (
            {name: _cut(entry, whole[name], ranks) for name, entry in fields[key].items()}
            for key, whole in (("cut_inputs", inputs), ("cut_outputs", outputs))
        )
        # Older sets lack these.
        checksum, shares = str(fields.get("checksum", "")), tuple(fields.get("shares", ()))
        files = tuple(dict(entry.items()) for entry in fields.get("files", ()))
        for listed in (shares, files):
            if len(listed) not in (0, ranks):
                raise ValueError(f"it lists {len(listed)} shares for {ranks} ranks")
        cuts = cut_inputs, cut_outputs
        return Plan(fields["strategy"], ranks, checksum, inputs, outputs, *cuts, shares, files)
    except (*DAMAGED_JSON, InputError) as error:
        raise ModelError(f'cannot read "{path}": {type(error).__name__}: {error}') from None
