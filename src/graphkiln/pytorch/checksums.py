"""Tells whether a tensor has changed, where possible without reading it.

PyTorch's version counters miss writes through `.data` and NumPy, and inference tensors have none.
But a storage that is marked copy-on-write loses the mark when anything asks to write to it. Since
it has no second owner, nothing is copied. So the mark is a dirty bit for the storage's checksum.
"""

import ctypes
import threading
import weakref
from typing import Any

import numpy as np
import torch

from graphkiln import _core

_marking = threading.Lock()
_marked: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
# Storages that cannot be marked, and the mappings that others have been moved out of.
_foreign: weakref.WeakSet[Any] = weakref.WeakSet()
_left_behind: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def checksum(tensor: torch.Tensor, storage: torch.UntypedStorage) -> int:
    """Covers at least the elements of a tensor on the CPU. `storage` is its own."""
    if torch._C._is_cow_tensor(tensor) and (known := _marked.get(storage)) is not None:
        return known
    with _marking:
        _marked.pop(storage, None)
        if _mark(tensor, storage):
            start = tensor.const_data_ptr() - tensor.storage_offset() * tensor.itemsize
            _marked[storage] = result = _crc32(start, storage.nbytes())
            return result
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return _crc32(tensor.const_data_ptr(), (last + 1) * tensor.itemsize if tensor.numel() else 0)


def _crc32(address: int, length: int) -> int:
    return _core.crc32(np.asarray((ctypes.c_uint8 * length).from_address(address)))


def _mark(tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    """Declines where a write could pass PyTorch by."""
    if storage in _foreign or tensor.numel() == 0:
        return False
    # A NumPy view forbids resizing, and is a user beside `tensor` and `storage`.
    if not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > 2:
        return False
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # The memory is not from PyTorch's allocator.
        if not _is_private_mapping(tensor.const_data_ptr()):
            _foreign.add(storage)
            return False
        # So are the weights of every safetensors file. Nobody else sees writes to them.
        _left_behind[storage] = other = storage.clone()
        storage._swap_data_ptr_(other)
        torch._lazy_clone(tensor)
    return True


def _is_private_mapping(address: int) -> bool:
    """Whether it lies in a file that is mapped copy-on-write."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, _, _, inode, *_ = line.split(maxsplit=5)
            if address < int(span.partition(b"-")[2], 16):
                return permissions == b"rw-p" and inode != b"0"
    return False
