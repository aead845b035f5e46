"""Fetches what `hf://owner/repo[@revision]/path` or a page of the hub names, into its cache."""

import contextlib
import functools
import mmap
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from urllib.parse import unquote

from graphkiln._base.imports import importing
from graphkiln._base.names import quoted
from graphkiln._engine import formats
from graphkiln.errors import ModelError, ResourceError, UnsupportedError

_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/?#]+|[^/?#]+)"
_KIND = r"(?:(?P<kind>model|dataset|space)s/)?+"
_ADDRESS = re.compile(rf"hf://{_KIND}(?P<name>[^/@]+/[^/@]+)(?:@{_REVISION})?(?:/(?P<path>.*))?")
# As a browser shows it. The oldest repositories have no owner.
_PAGE = re.compile(
    rf"https?://(?:www\.)?(?:huggingface|hf)\.co/{_KIND}(?P<name>[^/?#]+(?:/[^/?#]+)?)"
    rf"(?:/(?:blob|resolve|raw|tree)/{_REVISION}(?:/(?P<path>[^?#]*))?|/)?(?:[?#].*)?"
)
# How protobuf spells the key of an external tensor's file name.
_LOCATION_KEY = b"\x0a\x08location"


class Address(NamedTuple):
    kind: str
    name: str
    revision: str | None
    path: str

    @staticmethod
    def parsed(url: str) -> "Address":
        if match := _ADDRESS.fullmatch(url) or _PAGE.fullmatch(url.strip()):
            path = unquote(match["path"] or "") if match.re is _PAGE else match["path"] or ""
            revision = match["revision"] and unquote(match["revision"])
            if stays_inside(path):
                return Address(match["kind"] or "model", match["name"], revision, path)
        if url.startswith("hf://"):
            raise ModelError(f"{quoted(url)} is not of the form hf://owner/repo[@revision]/path")
        raise ModelError(
            f"{quoted(url)} is not the address of a file on huggingface.co; "
            "download the model, and load it by its path"
        )


def download(url: str) -> Path:
    """Returns the model's path in the cache, with its external weights beside it."""
    if not Address.parsed(url).path:
        raise ModelError(
            f"{quoted(url)} names no file: it is not of the form "
            "hf://owner/repo[@revision]/path.onnx, nor a file's address on the hub's site"
        )
    repository = Repository(url)
    return repository.fetch_model(repository.path)


def stays_inside(path: str) -> bool:
    return not posixpath.isabs(path) and ".." not in path.split("/")


class Repository:
    """The files of one commit, and the `path` among them that an address names.

    Cached files serve when the hub cannot be reached, or when HF_HUB_OFFLINE=1 is set.
    """

    def __init__(self, url: str) -> None:
        kind, self._name, self._revision, path = Address.parsed(url)
        self.path: PurePath = PurePath(path)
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
                'models on the hub need the "hub" extra; add it with: pip install huggingface_hub'
            ) from None
        self._errors, self._kind = errors, kind
        self._download = functools.partial(hf_hub_download, repo_type=kind)
        self._list = functools.partial(list_repo_files, repo_type=kind)
        self._snapshot = functools.partial(snapshot_download, repo_type=kind)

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
                f'the hub has no {self._kind} "{repository}"; if it is private, run `hf auth login`'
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
        is_text = formats.is_text(data[: formats.HEAD])
        if not is_text and (model.suffix == ".kiln" or data.find(_LOCATION_KEY) < 0):
            return set()
        if formats.mistaken_for_model(data[: formats.HEAD]):
            return set()  # The load says what it is.
    with importing:
        import onnx

    try:
        parse = formats.parse_text if is_text else onnx.ModelProto.FromString
        return set(_locations(parse(model.read_bytes())))
    except Exception as error:
        raise ModelError(f'"{model}" is not a readable ONNX model: {error}') from error


def _locations(message: Any) -> Iterator[str]:
    for field, value in message.ListFields():
        if field.name == "external_data":
            yield from (entry.value for entry in value if entry.key == "location")
        elif field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(child)
