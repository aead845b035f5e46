"""Tuning results on disk: one small file each, replaced whole, so writers need no lock."""

import contextlib
import functools
import hashlib
import json
import platform
from pathlib import Path

from graphkiln._base.files import DAMAGED_JSON, cache_folder, replacing
from graphkiln._core import instruction_set
from graphkiln._engine.options import NARROW
from graphkiln.errors import ResourceError

VERSION = 1
# The attributes that the CPU backend reads, and the values worth trying.
CHOICES = {"winograd_tile": (0, 2, 4), "block_rows": (12, 24, 48, 96, 240)}


@functools.cache
def this_device() -> str:
    """The processor and the instruction set in use."""
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            name, _, value = line.partition(":")
            fields.setdefault(name.strip(), value.strip())
    names = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    words = [platform.machine(), *(fields[name] for name in names if name in fields)]
    return " ".join([*words, instruction_set()])


class TuningCache:
    def __init__(
        self, device: str, threads: int, folder: Path | None = None, precision: str | None = None
    ) -> None:
        self._folder = folder or Path(cache_folder("tuning"))
        self._key = {"version": VERSION, "device": device, "threads": threads}
        if precision in NARROW:  # Float32's entries name none.
            self._key["precision"] = precision

    def _path(self, problem: str) -> Path:
        text = "\n".join(map(str, [*self._key.values(), problem]))
        return self._folder / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.json"

    def get(self, problem: str) -> dict[str, int] | None:
        """None if there is no entry, or none that can be trusted."""
        with contextlib.suppress(*DAMAGED_JSON):
            entry = json.loads(self._path(problem).read_bytes())
            settings: dict[str, int] = entry.pop("settings")
            known = all(type(v) is int and v in CHOICES[name] for name, v in settings.items())
            if known and entry == self._key | {"problem": problem}:
                return settings
        return None

    def put(self, problem: str, settings: dict[str, int]) -> None:
        """Without a writable cache, tuning just runs again next time."""
        entry = self._key | {"problem": problem, "settings": settings}
        with contextlib.suppress(OSError, ResourceError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._path(problem)) as file:
                file.write(f"{json.dumps(entry, indent=2)}\n".encode())
