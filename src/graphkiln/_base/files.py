"""Paths, and writing a file whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from graphkiln.errors import InputError, ResourceError

# What comes of reading a JSON file that is absent, malformed or of another structure.
DAMAGED_JSON = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


def checked_path(path: Any) -> str:
    with contextlib.suppress(TypeError, UnicodeError):
        if b"\0" not in os.fsencode(path):
            return os.fsdecode(path)
    raise InputError(f"{path!r} is not a path")


def is_address(source: str) -> bool:
    """Whether it is for `hub` to fetch or to refuse, and not a path."""
    return source.startswith(("hf://", "https://", "http://"))


def check_destination(path: str) -> None:
    """Finds the usual reasons why a write would fail, ahead of the work that leads to it."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ResourceError(f'cannot write "{path}": it is not a regular file')
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise ResourceError(f'cannot write "{path}": there is no folder "{folder}"')


def cache_folder(name: str) -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "graphkiln", name)


def write_through(file: BinaryIO) -> None:
    """Makes a full disk show now."""
    file.flush()
    os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields a draft that takes the place of `path` if the block ends well.

    Whoever has the old file open or mapped goes on seeing the old contents.
    """
    path = checked_path(path)
    check_destination(path)
    # A link is replaced, not followed: in a model cache it leads to a file that others share.
    draft = os.path.join(os.path.dirname(path), f".graphkiln-{os.urandom(6).hex()}")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):  # A private file stays private.
                os.chmod(draft, os.stat(path).st_mode & 0o777)
            yield file
            write_through(file)
        os.replace(draft, path)
    except OSError as error:
        raise ResourceError(f'cannot write "{path}": {error.strerror or error}') from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
