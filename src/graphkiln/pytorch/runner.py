"""Runs one translated graph, on the weights that each call brings.

TorchDynamo passes weights as arguments, and uses one graph for every instance of a class. To be
packed they must be constants, so there is a model for each set of weights, while that set lives.
"""

import itertools
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from graphkiln._base import convert
from graphkiln._engine.compiler import Compiler
from graphkiln._engine.options import LoadOptions, check_precision
from graphkiln.errors import InputError
from graphkiln.loading import MOST_THREADS, check_options, opened_device
from graphkiln.model import Model
from graphkiln.pytorch.checksums import checksum
from graphkiln.pytorch.translation import Port, Translated, inverse

# A weight that has cost so many loads, each for one call, is passed as an input instead.
_MOST_WASTED_LOADS = 3
# It gets another chance after so many calls, and then after twice as many each time.
_FIRST_PROBATION = 256


class Options(NamedTuple):
    """What `torch.compile` may have in `options`."""

    device: str = "cpu"
    precision: str | None = None
    threads: int | None = None
    fallback: str | None = None
    freeze: bool = False

    @staticmethod
    def checked(given: Mapping[str, Any]) -> "Options":
        for name in given.keys() - Options._fields:
            raise InputError(f"there is no option {name!r}; there are {', '.join(Options._fields)}")
        options = Options(**given)
        check_options(options.threads, options.fallback)
        check_precision(options.precision)
        return options


class _Loaded(NamedTuple):
    model: Model
    fed: list[tuple[int, Port]]


class _Entry:
    """Holds a model until one of the storages that it was made from is freed."""

    def __init__(self, loaded: _Loaded, storages: list[Any], checksums: list[int]) -> None:
        self.slot = slot = [loaded]
        self.storages = [weakref.ref(storage, lambda _: slot.clear()) for storage in storages]
        self.checksums = checksums
        self.is_reused = False


class Runner:
    _boxed_call = True  # AOTAutograd then passes one list.

    def __init__(self, translated: Translated, options: Options) -> None:
        self._translated, self._options = translated, options
        ports = [*translated.inputs.values(), *translated.outputs]
        devices = {port.device for port in ports if port.device}
        elsewhere = sorted(str(device) for device in devices if device.type != "cpu")
        if elsewhere and options.device == "cpu":
            raise InputError(
                f'some tensors are on {elsewhere[0]}, but the device is "cpu": move them, '
                'or name their device, as in options={"device": "nvidia"}'
            )
        self._on_device = bool(elsewhere)
        # A device reads its own tensors in place, which costs less than watching them.
        self._weights = [
            place
            for place in translated.weights
            if options.freeze or translated.inputs[place].device.type == "cpu"
        ]
        self._constants = self._weights
        self._entries: dict[tuple[int, ...], _Entry] = {}
        self._wasted: Counter[int] = Counter()
        self._probation, self._calls_left = _FIRST_PROBATION, 0
        self._lock = threading.Lock()

    def __call__(self, arguments: Sequence[Any]) -> Any:
        if not self._translated.outputs:
            return self._translated.finish()
        with self._lock:
            model, fed = self._model_for(arguments)
        feeds = {port.name: _fed(port, arguments[place]) for place, port in fed}
        results = model.run(feeds, on_device=self._on_device)
        return self._translated.finish(*map(_returned, self._translated.outputs, results.values()))

    def _model_for(self, arguments: Sequence[Any]) -> _Loaded:
        if self._calls_left:
            self._calls_left -= 1
            if not self._calls_left:
                self._choose_constants(self._weights)
        tensors = [arguments[place] for place in self._constants]
        storages = [tensor.untyped_storage() for tensor in tensors]
        key = (*map(id, storages), *map(torch.Tensor.storage_offset, tensors))
        checksums = [] if self._options.freeze else [*map(checksum, tensors, storages)]
        entry = self._entries.get(key)
        if entry and entry.slot and entry.checksums == checksums:
            entry.is_reused = True
            return entry.slot[0]

        self._discard_outdated(key, checksums)
        restless = {place for place, count in self._wasted.items() if count >= _MOST_WASTED_LOADS}
        if restless:
            self._choose_constants([place for place in self._constants if place not in restless])
            self._calls_left, self._probation = self._probation, 2 * self._probation
            return self._model_for(arguments)
        loaded = self._load(arguments)
        self._entries[key] = _Entry(loaded, storages, checksums)
        return loaded

    def _choose_constants(self, places: list[int]) -> None:
        self._constants = places
        self._entries.clear()
        self._wasted.clear()

    def _discard_outdated(self, key: tuple[int, ...], checksums: list[int]) -> None:
        """Also counts against each weight the models that its changes have made useless."""
        for other, entry in list(self._entries.items()):
            if not entry.slot:
                changes = [storage() is None for storage in entry.storages]
            elif other == key:
                changes = [*map(operator.ne, entry.checksums, checksums)]
            else:
                continue
            del self._entries[other]
            if entry.is_reused:
                self._wasted.clear()
            else:
                self._wasted.update(itertools.compress(self._constants, changes))

    def _load(self, arguments: Sequence[Any]) -> _Loaded:
        options, fed = self._options, dict(self._translated.inputs)
        graph = self._translated.graph.copy()
        inputs = {value.name: value for value in graph.inputs}
        for place in self._constants:
            port = fed.pop(place)
            # A copy, since handing out the weight's own address would count as a write.
            weight = convert.as_array(_fed(port, arguments[place].to("cpu", copy=True)))
            graph.replace(inputs[port.name], graph.constant(weight, port.name))
            graph.remove_input(inputs[port.name])
        graph.tidy()
        threads = options.threads or min(torch.get_num_threads(), MOST_THREADS)
        loading = LoadOptions.checked(threads, True, (), (), ())
        # The graph is given away, so that only the packed weights stay.
        compiler = Compiler(loading._replace(precision=options.precision), [graph].pop)
        opened = opened_device(options.device, options.fallback, options.precision)
        return _Loaded(Model(compiler, options.device, opened), [*fed.items()])


def _fed(port: Port, value: Any) -> Any:
    """A view of the argument, unless it has gaps."""
    if port.device is None:
        return value
    if port.order:
        value = value.permute(port.order)
    if port.is_complex:
        value = torch.view_as_real(value.resolve_conj())
    return value.detach().contiguous()


def _returned(port: Port, result: Any) -> Any:
    if not isinstance(result, np.ndarray):
        tensor = torch.from_dlpack(result).to(port.device or "cpu")
    elif result.dtype.isbuiltin == 2:  # One of ml_dtypes', which PyTorch names alike.
        bits = torch.from_numpy(result.view(f"i{result.itemsize}"))
        tensor = bits.view(getattr(torch, result.dtype.name))
    else:
        tensor = torch.from_numpy(result)
    if port.device is None:
        return tensor.item()
    if port.is_complex:
        tensor = torch.view_as_complex(tensor)
    return tensor.permute(inverse(port.order)) if port.order else tensor
