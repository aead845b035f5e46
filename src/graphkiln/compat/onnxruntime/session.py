"""InferenceSession, and what it tells about its model."""

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from graphkiln import ValueSpec
from graphkiln._base import convert
from graphkiln._base.names import quoted, several
from graphkiln.compat.onnxruntime.options import (
    CPU,
    ProviderOptions,
    RunOptions,
    SessionOptions,
    check_providers,
)
from graphkiln.compat.onnxruntime.sources import load_model
from graphkiln.compat.onnxruntime.values import IOBinding, OrtValue, type_name
from graphkiln.errors import Error, InputError, UnsupportedError

Names = Sequence[str] | None
Feeds = Mapping[str, Any]

# These name ONNX Runtime's own optimizers, and say where to look for its own settings.
_HARMLESS_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def _type_text(row: tuple[Any, ...], spec: ValueSpec) -> str:
    _, _, item, key, optional, *_ = row
    text = f"tensor({type_name(spec.dtype)})"
    keys = type_name(convert.numpy_type(key) if key else None)
    if spec.kind == "map":
        text = f"map({keys},{text})"
    elif spec.kind == "sequence":
        # The maps in a sequence are a classifier's scores.
        text = f"seq(map({keys},tensor(float)))" if item == convert.MAP else f"seq({text})"
    return f"optional({text})" if optional else text


class InferenceSession:
    """A `graphkiln.Model` on the CPU."""

    _precision: str | None = None  # as given to `install`

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: ProviderOptions = None,
        **keywords: Any,
    ) -> None:
        if unknown := sorted(keywords.keys() - _HARMLESS_KEYWORDS):
            raise UnsupportedError(f"InferenceSession has no option {', '.join(unknown)}")
        check_providers(providers, provider_options)
        options = self._options = sess_options or SessionOptions()
        if not isinstance(options, SessionOptions):
            raise InputError(f"sess_options must be SessionOptions, not {type(options).__name__}")
        if options.enable_profiling:
            raise UnsupportedError("for a profile, run: graphkiln profile MODEL --trace FILE")
        self._model_path = (
            os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        )
        self._sizes = dict(options._sizes)
        self._model = load_model(path_or_bytes, options, self._precision)
        if options.optimized_model_filepath:
            self._model.to_onnx(options.optimized_model_filepath)

    @functools.cached_property
    def _signature(self) -> tuple[Any, Any, dict[str, str]]:
        return self._model._core.graph().signature()

    def _described(self, row: tuple[Any, ...], spec: ValueSpec) -> NodeArg:
        sizes = (spec.shape or ()) if spec.kind == "tensor" else ()
        shape = [self._sizes.get(size, size) if isinstance(size, str) else size for size in sizes]
        return NodeArg(row[0], _type_text(row, spec), shape)

    def _inputs(self, with_default: bool) -> list[NodeArg]:
        specs = self._model.inputs
        rows = (row for row in self._signature[0] if (row[-1] is not None) == with_default)
        return [self._described(row, specs[row[0]]) for row in rows]

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs(with_default=False)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._inputs(with_default=True)

    def get_outputs(self) -> list[NodeArg]:
        specs = self._model.outputs
        return [self._described(row, specs[row[0]]) for row in self._signature[1]]

    def get_modelmeta(self) -> ModelMetadata:
        facts = self._model._compiler.description()
        return ModelMetadata(
            facts.get("producer_name", ""),
            facts.get("graph_name", ""),
            facts.get("graph_doc_string", ""),
            facts.get("domain", ""),
            facts.get("doc_string", ""),
            facts.get("model_version", 0),
            dict(self._signature[2]),
        )

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: ProviderOptions = None
    ) -> None:
        check_providers(providers, provider_options)

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty because profiling is off."""
        return ""

    def disable_fallback(self) -> None:
        """There is one provider, so none to fall back on."""

    enable_fallback = disable_fallback

    def run(
        self, output_names: Names, input_feed: Feeds, run_options: RunOptions | None = None
    ) -> list[Any]:
        return self._run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Names,
        input_dict_ort_values: Feeds,
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self._run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Names,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        def work() -> None:
            try:
                results, failure = self._run(output_names, input_feed, run_options), ""
            except Error as error:
                results, failure = [], str(error)
            callback(results, user_data, failure)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not iobinding._outputs:
            raise InputError("no output is bound")
        out = {name: array for name, array in iobinding._outputs.items() if array is not None}
        iobinding._results = self._run([*iobinding._outputs], iobinding._inputs, run_options, out)

    def _run(
        self, names: Names, feeds: Feeds, options: RunOptions | None, out: Feeds | None = None
    ) -> list[Any]:
        if options is not None and options.terminate:
            raise Error("the run was not started, because RunOptions.terminate is set")
        if not isinstance(feeds, dict) and not isinstance(feeds, Mapping):
            raise InputError(f"inputs must be a dict by name, not {type(feeds).__name__}")
        names = None if names is None else several(names)
        feeds = {
            name: value._value if type(value) is OrtValue else value
            for name, value in feeds.items()
            if value is not None or name in self._model.inputs
        }
        if self._sizes:
            self._check_overrides(feeds)
        results = self._model.run(feeds, names or None, out)
        return [results[name] for name in names or self._model._executable.output_names]

    def _check_overrides(self, feeds: Feeds) -> None:
        for name, spec in self._model.inputs.items():
            shape = getattr(feeds.get(name), "shape", ())
            for label, size in zip(spec.shape or (), shape, strict=False):
                if isinstance(label, str) and self._sizes.get(label, size) != size:
                    raise InputError(
                        f"input {quoted(name)} has shape {tuple(shape)}, "
                        f"but {quoted(label)} is overridden to {self._sizes[label]}"
                    )
