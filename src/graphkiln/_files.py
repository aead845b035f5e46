"""Paths, and writing a file whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

from graphkiln.errors import InputError, ResourceError


def checked_path(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path):
        raise InputError(f"{path!r} is not a path")
    return os.fsdecode(path)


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
    if os.path.exists(path) and not os.path.isfile(path):
        raise ResourceError(f'cannot write "{path}": it is not a regular file')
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
