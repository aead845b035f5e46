"""Finds a language model's file and those that describe it, on disk or on the hub."""

import os
from pathlib import Path, PurePath
from typing import NamedTuple

from graphkiln._base.files import checked_path, is_address
from graphkiln._base.names import quoted
from graphkiln._engine import hub
from graphkiln.errors import ModelError
from graphkiln.generation import configs

# What a folder stands for, where it holds several models.
_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")
_MOST_LISTED = 12


class Files(NamedTuple):
    model: Path
    # Those of `configs.NAMES` that it has, by name.
    companions: dict[str, Path]


class _Disk:
    """What `hub.Repository` offers, for local files."""

    def __init__(self, path: str) -> None:
        self.path = Path(os.path.abspath(path))  # Links stay: a cache's files are all links.

    def has(self, file: PurePath) -> bool:
        return os.path.isfile(file)

    def under(self, folder: PurePath) -> list[PurePath]:
        if not os.path.isdir(folder):
            return []
        return [file for pattern in ("*.*", "*/*.*") for file in Path(folder).glob(pattern)]

    def fetch(self, file: PurePath) -> Path:
        return Path(file)

    fetch_model = fetch


def locate(source: str | os.PathLike[str]) -> Files:
    """Nothing large is downloaded unless the tokenizer is there too."""
    text = checked_path(source)
    store = hub.Repository(text) if is_address(text) else _Disk(text)
    model = store.path if store.has(store.path) else _model_in(store, text)
    if model.suffix in (".json", ".jinja", ".data", ".onnx_data"):
        raise ModelError(f"{quoted(text)} is not a model; name the .onnx file, or its folder")
    # Optimum's layout has the models in onnx/, and all else above that.
    folders = [model.parent]
    if not store.has(model.parent / configs.TOKENIZER):
        folders.insert(0, model.parent.parent)
    found = {
        name: folder / name
        for folder in folders
        for name in configs.NAMES
        if store.has(folder / name)
    }
    if configs.TOKENIZER not in found:
        raise ModelError(
            f"there is no {configs.TOKENIZER} beside {quoted(model)} or in the folder above; "
            "transformers writes one, with AutoTokenizer's save_pretrained"
        )
    companions = {name: store.fetch(file) for name, file in found.items()}
    return Files(store.fetch_model(model), companions)


def _model_in(store: "hub.Repository | _Disk", source: str) -> PurePath:
    folder = store.path
    if store.has(path := folder / configs.GENAI):
        name = configs.Config(store.fetch(path)).get("model.decoder.filename", str)
        if name and not (hub.stays_inside(name) and store.has(folder / name)):
            raise ModelError(f"{quoted(source)} lacks {quoted(name)}, which {configs.GENAI} names")
        if name:
            return folder / str(name)
    for usual in (folder / inner / name for inner in ("", "onnx") for name in _USUAL_NAMES):
        if store.has(usual):
            return usual
    files = store.under(folder)
    models = sorted(file for file in files if file.suffix in (".onnx", ".kiln"))
    if len(models) == 1:
        return models[0]
    if models:
        names = ", ".join(quoted(file.relative_to(folder)) for file in models[:_MOST_LISTED])
        more = ", ..." * (len(models) > _MOST_LISTED)
        raise ModelError(f"{quoted(source)} holds several models; name one of {names}{more}")
    if not files:
        raise ModelError(f"{quoted(source)} does not exist, or is an empty folder")
    raise ModelError(
        f"{quoted(source)} holds no .onnx file; onnxruntime-genai's builder or Optimum exports one"
    )
