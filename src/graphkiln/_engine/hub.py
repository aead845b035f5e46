"""Fetches `hf://owner/repo[@revision]/path.onnx` into the Hugging Face cache."""

import mmap
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from graphkiln._base.imports import importing
from graphkiln.errors import ModelError, ResourceError, UnsupportedError

_URL = re.compile(
    r"hf://(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?"
    r"/(?P<file>.+)"
)
# How protobuf spells the key of an external tensor's file name.
_LOCATION_KEY = b"\x0a\x08location"


def download(url: str) -> Path:
    """Returns the model's path in the cache, with its external weights beside it.

    Cached files serve when the hub cannot be reached, or when HF_HUB_OFFLINE=1 is set.
    """
    match = _URL.fullmatch(url)
    if not match or not _stays_inside(match["file"]):
        raise ModelError(f'"{url}" is not of the form hf://owner/repo[@revision]/path.onnx')
    repository, file = match["repository"], PurePosixPath(match["file"])
    model = _fetch(repository, file, match["revision"] and unquote(match["revision"]))
    # The weights must come from the same commit, even if the branch has moved meanwhile.
    commit = model.parents[len(file.parts) - 1].name
    for location in sorted(_external_files(model)):
        if not _stays_inside(location):
            raise ModelError(f'{url} keeps weights in "{location}", outside its own folder')
        _fetch(repository, file.parent / location, commit)
    return model


def _stays_inside(path: str) -> bool:
    return not posixpath.isabs(path) and ".." not in path.split("/")


def _fetch(repository: str, file: PurePosixPath, revision: str | None) -> Path:
    try:
        with importing:
            from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise UnsupportedError(
            'hf:// sources need the "hub" extra; add it with: pip install huggingface_hub'
        ) from None
    try:
        return Path(hf_hub_download(repository, str(file), revision=revision))
    except errors.GatedRepoError as error:
        raise ModelError(
            f'"{repository}" is gated: accept its terms on the hub, then run `hf auth login`'
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f'the hub has no model "{repository}"; if it is private, run `hf auth login`'
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f'"{repository}" has no revision "{revision}"') from error
    except errors.RemoteEntryNotFoundError as error:
        raise ModelError(f'"{repository}" has no file "{file}"') from error
    except errors.LocalEntryNotFoundError as error:
        raise ResourceError(
            f'"{file}" of "{repository}" is not in the cache, and the hub did not supply it: '
            f"{error.__cause__ or 'it is unreachable, or HF_HUB_OFFLINE is set'}"
        ) from error
    except Exception as error:  # Each release of the client has its own transport errors.
        raise ResourceError(f'cannot download "{file}" of "{repository}": {error}') from error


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
