"""Reads and writes the array files that the command line names."""

import re
import types
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln import _core
from graphkiln._base.files import replacing
from graphkiln._base.names import quoted
from graphkiln.errors import Error, InputError

Array = NDArray[Any]

# zipfile cuts a name at a zero, and refuses bytes that are not UTF-8.
_UNFIT_FOR_ZIP = re.compile(r"[\0\ud800-\udfff]")


def read(path: Path) -> dict[str, Array]:
    """The arrays of an .npy, .npz or ONNX .pb file. One that has no name is under ""."""
    if path.suffix not in (".npy", ".npz", ".pb"):
        raise InputError(f'"{path}" is not an .npy, .npz or .pb file')
    try:
        if path.suffix == ".pb":
            name, array = _core.read_tensor(path.read_bytes())
            return {name: array}
        with path.open("rb") as file:
            if path.suffix == ".npy":
                return {"": np.lib.format.read_array(file)}
            members = dict(np.lib.npyio.NpzFile(file))
        for name, member in members.items():
            if not isinstance(member, np.ndarray):
                raise ValueError(f"{quoted(name)} is not an array")
        return members
    except OSError as error:
        raise InputError(f'cannot read "{path}": {error.strerror or error}') from error
    except Exception as error:  # NumPy and zipfile raise many kinds for a damaged file.
        raise InputError(f'"{path}" is not a valid {path.suffix} file: {error}') from error


def flatten(values: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """The tensors in `values`: NAME.0, NAME.1 for a sequence, NAME.keys, NAME.values for a map."""
    for name, value in values.items():
        if isinstance(value, list):
            yield from flatten({f"{name}.{index}": item for index, item in enumerate(value)})
        elif isinstance(value, dict):
            yield f"{name}.keys", np.array(list(value))
            yield f"{name}.values", np.array(list(value.values()))
        elif value is not None:
            yield name, np.asarray(value)


def write(path: Path, values: Mapping[str, Any]) -> None:
    """Writes an .npz file, or an .npy file of one tensor, whole or not at all."""
    tensors: dict[str, Array] = {}
    for name, array in flatten(values):
        if name in tensors or (path.suffix == ".npz" and _UNFIT_FOR_ZIP.search(name)):
            raise Error(f'"{path}" cannot hold an output under the name {quoted(name)}')
        # Strings would be pickled as objects, which np.load refuses.
        tensors[name] = array.astype(str) if array.dtype == object else array
    if path.suffix == ".npy" and len(tensors) != 1:
        raise Error(f'"{path}" can hold one tensor, not {len(tensors)}: use .npz, or --select one')
    with replacing(path) as file:
        if path.suffix == ".npy":
            # Given a real file, NumPy writes through C's stdio, and can miss that the disk is full.
            np.save(types.SimpleNamespace(write=file.write), next(iter(tensors.values())))
        else:
            # np.savez takes names as keywords, so it cannot save an output called "file".
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in tensors.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
