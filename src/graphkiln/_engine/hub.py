"""Fetches what `hf://owner/repo[@revision]/path` names into the Hugging Face cache."""

import contextlib
import functools
import mmap
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote

from graphkiln._base.imports import importing
from graphkiln.errors import ModelError, ResourceError, UnsupportedError

_URL = re.compile(
    r"hf://(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?"
    r"(?:/(?P<path>.*))?"
)
# How protobuf spells the key of an external tensor's file name.
_LOCATION_KEY = b"\x0a\x08location"


def download(url: str) -> Path:
    """Returns the model's path in the cache, with its external weights beside it."""
    if not (match := _URL.fullmatch(url)) or not match["path"]:
        raise ModelError(f'"{url}" is not of the form hf://owner/repo[@revision]/path.onnx')
    repository = Repository(url)
    return repository.fetch_model(repository.path)


def stays_inside(path: str) -> bool:
    return not posixpath.isabs(path) and ".." not in path.split("/")


class Repository:
    """The files of one commit, and the `path` among them that an address names.

    Cached files serve when the hub cannot be reached, or when HF_HUB_OFFLINE=1 is set.
    """

    def __init__(self, url: str) -> None:
        match = _URL.fullmatch(url)
        if not match or not stays_inside(match["path"] or ""):
            raise ModelError(f'"{url}" is not of the form hf://owner/repo[@revision]/path')
        self.path: PurePath = PurePath(match["path"] or "")
        self._name, self._revision = match["repository"], match["revision"]
        self._revision = self._revision and unquote(self._revision)
        try:
            with importing:
                # The package imports its parts lazily, which must happen under the lock.
                from huggingface_hub import (
                    errors,
                    hf_hub_download,
                    list_repo_files,
                    snapshot_download,
                )
        except ImportError:
            raise UnsupportedError(
                'hf:// sources need the "hub" extra; add it with: pip install huggingface_hub'
            ) from None
        self._errors, self._download = errors, hf_hub_download
        self._list, self._snapshot = list_repo_files, snapshot_download

    def has(self, file: PurePath) -> bool:
        return file in self._files

    def under(self, folder: PurePath) -> list[PurePath]:
        return [file for file in self._files if file.is_relative_to(folder)]

    def fetch(self, file: PurePath) -> Path:
        with self._explaining(f'"{file}"'):
            path = Path(self._download(self._name, str(file), revision=self._revision))
        # The next files must come from the same commit, even if the branch moves meanwhile.
        self._revision = path.parents[len(file.parts) - 1].name
        return path

    def fetch_model(self, file: PurePath) -> Path:
        model = self.fetch(file)
        for location in sorted(_external_files(model)):
            if not stays_inside(location):
                raise ModelError(
                    f'"{file}" of "{self._name}" keeps weights in "{location}", '
                    "outside its own folder"
                )
            self.fetch(file.parent / location)
        return model

    @functools.cached_property
    def _files(self) -> set[PurePath]:
        try:
            with self._explaining("the list of files"):
                names = self._list(self._name, revision=self._revision)
            return {PurePath(name) for name in names if stays_inside(name)}
        except ResourceError:
            with contextlib.suppress(self._errors.LocalEntryNotFoundError):
                root = Path(
                    self._snapshot(
                        self._name,
                        revision=self._revision,
                        local_files_only=True,
                        allow_patterns=[],
                    )
                )
                return {file.relative_to(root) for file in root.rglob("*") if file.is_file()}
            raise

    @contextlib.contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        errors, repository = self._errors, self._name
        try:
            yield
        except errors.GatedRepoError as error:
            raise ModelError(
                f'"{repository}" is gated: accept its terms on the hub, then run `hf auth login`'
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ModelError(
                f'the hub has no model "{repository}"; if it is private, run `hf auth login`'
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f'"{repository}" has no revision "{self._revision}"') from error
        except errors.RemoteEntryNotFoundError as error:
            raise ModelError(f'"{repository}" has no file {what}') from error
        except errors.LocalEntryNotFoundError as error:
            raise ResourceError(
                f'{what} of "{repository}" is not in the cache, and the hub did not supply it: '
                f"{error.__cause__ or 'it is unreachable, or HF_HUB_OFFLINE is set'}"
            ) from error
        except Exception as error:  # Each release of the client has its own transport errors.
            raise ResourceError(f'cannot download {what} of "{repository}": {error}') from error


def _external_files(model: Path) -> set[str]:
    """The files that the model's tensors name. Most models name none, and skip importing onnx."""
    if model.stat().st_size == 0:
        return set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if model.suffix == ".kiln" or data.find(_LOCATION_KEY) < 0:
            return set()
    with importing:
        import onnx

    try:
        return set(_locations(onnx.load_model(model, "protobuf", load_external_data=False)))
    except Exception as error:
        raise ModelError(f'"{model}" is not a readable ONNX model: {error}') from error


def _locations(message: Any) -> Iterator[str]:
    for field, value in message.ListFields():
        if field.name == "external_data":
            yield from (entry.value for entry in value if entry.key == "location")
        elif field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(child)
