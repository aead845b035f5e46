"""Writes a model and its data file, so that the two belong together at every moment."""

import contextlib
import os
import shutil
from collections.abc import Callable

import onnx

from graphkiln._base.files import replacing, write_through
from graphkiln.errors import ResourceError
from graphkiln.export.tensors import Store

_PAGE = 4096


def write_with_data(path: str, write: Callable[[Store], onnx.ModelProto]) -> onnx.ModelProto:
    """`write` makes the message, and hands its large tensors to the store.

    No rename replaces two files. So while an earlier data file is replaced, `path` holds an interim
    model, which finds the new data under a second name.
    """
    data_path, second_path = f"{path}.data", f"{path}.{os.urandom(4).hex()}.data"
    offsets = []
    with replacing(path) as file, replacing(data_path) as data_file:

        def store(data: memoryview) -> tuple[str, int]:
            offsets.append(data_file.seek(-data_file.tell() % _PAGE, os.SEEK_CUR))
            data_file.write(data)
            return os.path.basename(data_path), offsets[-1]

        model = write(store)
        file.write(model.SerializeToString())
        write_through(data_file)
        write_through(file)
        if os.path.exists(data_path):
            again = iter(offsets)
            interim = write(lambda _: (os.path.basename(second_path), next(again)))
            try:
                with replacing(path) as interim_file:
                    interim_file.write(interim.SerializeToString())
                    _name_again(data_file.name, second_path)
            except ResourceError:
                _remove(second_path)
                raise
    _remove(second_path)
    return model


def _name_again(path: str, second_path: str) -> None:
    try:
        os.link(path, second_path)
    except OSError:  # Some file systems have no hard links.
        with open(path, "rb") as file, replacing(second_path) as copy:
            shutil.copyfileobj(file, copy)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
