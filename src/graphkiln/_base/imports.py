"""Imports on demand that a fork cannot interrupt.

A child that inherits another thread's unfinished import waits for ever when it needs that module.
"""

import importlib
import os
import threading
from types import ModuleType

importing = threading.RLock()
os.register_at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)


def module(name: str) -> ModuleType:
    with importing:
        return importlib.import_module(name)
