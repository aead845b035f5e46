"""From any source to a loaded model."""

import copyreg
import functools
import io
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from graphkiln import _core
from graphkiln._base.imports import importing
from graphkiln._engine.compiler import Compiler
from graphkiln._engine.options import LoadOptions, check_precision
from graphkiln._engine.sources import Source as Source
from graphkiln._engine.sources import opened_source as opened_source
from graphkiln.errors import InputError
from graphkiln.model import Model
from graphkiln.rewriting import Pass, Rule, builtin_names

MOST_THREADS = 256


def load(
    source: Source,
    device: str = "cpu",
    threads: int | None = None,
    optimize: bool = True,
    fallback: str | None = None,
    *,
    memory_limit: int | None = None,
    rules: Iterable[Rule] = (),
    passes: Iterable[Pass] = (),
    disable: Iterable[str] = (),
    check_weights: bool = True,
    mmap: bool = False,
    precision: str | None = None,
) -> Model:
    """Loads an ONNX model, or a .kiln file from `Model.save`.

    `source` is a path, the model's bytes, an `onnx.ModelProto`, the result of `torch.onnx.export`,
    "hf://owner/repo[@revision]/path.onnx", or a file's address on the hub's site. `threads`
    defaults to the cores that the process may use. With `optimize=False` the graph runs as
    imported, on the portable kernels.

    `device` is "cpu", "infini:cpu", or an InfiniRT device such as "nvidia" or "ascend:1". A node
    that the device cannot run is an error, unless `fallback` is "cpu"; see `Model.placement`.

    `precision` is the narrowest arithmetic that products may use: "16-bit" and "8-bit" trade
    accuracy for speed, and "32-bit" never goes below float32. None computes as the file asks.

    `memory_limit` is in bytes. A load or run that would allocate more raises `ResourceError`.

    `rules` and `passes` are rewrites of your own, and `disable` names any to leave out; see
    `graphkiln.rewriting`.

    The model holds its weights in memory of its own. With `mmap=True` it uses the file's pages
    where it can, which processes share. You then promise that nothing writes into the file while
    the model lives. `check_weights=False` skips those of a .kiln file's weights that are not read.
    """
    if memory_limit is not None and not (
        isinstance(memory_limit, int | float | np.integer) and 1 <= memory_limit < 2**63
    ):
        raise InputError(f"memory_limit must be a number of bytes, not {memory_limit!r}")
    check_options(threads, fallback)
    check_precision(precision, optimize, device)
    options = LoadOptions.checked(int(threads or 0), bool(optimize), rules, passes, disable)
    opened = opened_device(device, fallback, precision)
    options = options._replace(memory_limit=memory_limit, mmap=bool(mmap), precision=precision)
    with (
        _core.MemoryLimit(int(memory_limit or 0)),
        opened_source(
            source, _core.Access.MAP if options.mmap else _core.Access.COPY, options.threads
        ) as contents,
    ):
        model = Model(Compiler.reading(contents, options), device, opened)
        if check_weights:
            contents.check_weights()
    return model


def _pickled(model: Model) -> tuple[Any, ...]:
    """A model pickles as its simplified graph, which the other process loads in the same way."""
    options = model._compiler.options
    fallback = "cpu" if any(place.reason for place in model.placement) else None
    disable = [name for name in builtin_names() if name in options.disabled]
    reload = functools.partial(
        load, memory_limit=options.memory_limit, disable=disable, precision=options.precision
    )
    with importing:
        from graphkiln.export import kiln

    file = io.BytesIO()
    kiln.write(file, model._compiler, None)
    return reload, (
        file.getvalue(),
        model._device,
        options.threads or None,
        options.optimize,
        fallback,
    )


copyreg.pickle(Model, _pickled)


def check_options(threads: int | None, fallback: str | None) -> None:
    if fallback not in (None, "cpu"):
        raise InputError(f'fallback must be "cpu" or None, not {fallback!r}')
    if threads is not None and not (isinstance(threads, Integral) and 0 < threads <= MOST_THREADS):
        raise InputError(f"threads must be from 1 to {MOST_THREADS}, not {threads!r}")


def from_graph(
    graph: _core.Graph,
    device: str = "cpu",
    threads: int | None = None,
    optimize: bool = True,
    fallback: str | None = None,
    disable: Iterable[str] = (),
    precision: str | None = None,
) -> Model:
    """Like `load`, for a graph built or edited in Python. The graph stays the caller's."""
    options = LoadOptions.checked(threads or 0, optimize, (), (), disable)
    compiler = Compiler(options._replace(precision=precision), graph.copy().copy)
    return Model(compiler, device, opened_device(device, fallback, precision))


def opened_device(device: str, fallback: str | None, precision: str | None) -> _core.Device | None:
    if device == "cpu":
        return None
    with importing:
        from graphkiln.devices import open_device

    return open_device(device, fallback is not None, precision)
