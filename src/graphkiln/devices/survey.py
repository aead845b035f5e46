"""Which operators work on a device: found once in a child process, then remembered."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from graphkiln._base.files import DAMAGED_JSON, cache_folder, replacing
from graphkiln.devices.plugin import ONNX_TYPES, Plugin
from graphkiln.devices.trials import LOST_PRECISION
from graphkiln.errors import ResourceError

# Variables that choose the libraries, the device behind an index, or the precision of products.
_INFLUENCES = re.compile("LD_LIBRARY_PATH|VISIBLE_DEVICES|DEVICE_ORDER|TF32")


class Finding(NamedTuple):
    """How one implementation of an operator did, from one element type to another."""

    name: str
    operand: str
    result: str
    slot: int
    fault: str  # empty if it works
    strays: bool = False  # from the stream it is given. Only its slot's first sound finding says


def _states(files: Iterable[str | Path]) -> list[list[int]]:
    return [[s.st_size, s.st_mtime_ns, s.st_ino] for s in map(os.stat, files)]


def _request(plugin: Plugin, kind: str, index: int) -> dict[str, Any]:
    return {"plugin": dataclasses.asdict(plugin), "kind": kind, "index": index}


def _record_for(request: dict[str, Any], plugin: Plugin) -> Path:
    """The file named after all that could change the findings, and is known before a trial."""
    files = [
        *map(Path, [plugin.path, *plugin.libraries]),
        *sorted(Path(__file__).parent.glob("*.py")),
    ]
    versions = [str(getattr(sys.modules.get(name), "__version__", "")) for name in plugin.modules]
    variables = sorted(item for item in os.environ.items() if _INFLUENCES.search(item[0]))
    key = json.dumps([request, _states(files), versions, variables])
    digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    return Path(cache_folder("trials"), f"{digest}.json")


def _run_trials(request: dict[str, Any]) -> dict[str, Any]:
    folders = [entry for entry in sys.path if isinstance(entry, str)]  # imports skip the others
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    environment.pop("INFINI_OPS_TRACE_CALLS", None)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        module = f"{__package__}.trial_process"
        child = subprocess.run(
            [sys.executable, "-P", "-m", module, json.dumps(request), report],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if not report.exists():
            raise ResourceError(
                f"a process that loaded the device's libraries ended with status "
                f"{child.returncode}:\n{child.stderr[-2000:]}"
            )
        outcome: dict[str, Any] = json.loads(report.read_text())
    if "error" in outcome:
        raise ResourceError(outcome["error"])
    return outcome | {"states": _states(outcome["libraries"])}


def _check_addition(findings: list[Finding]) -> None:
    additions = [f for f in findings if f[:3] == ("Add", "float32", "float32")]
    if additions and all(finding.fault for finding in additions):
        raise ResourceError(
            f"a trial of InfiniOps' Add {additions[0].fault}. The usual cause is an InfiniOps "
            "built against another InfiniRT than the one in use: rebuild it against this one."
        )


def findings_for(plugin: Plugin, kind: str, index: int) -> list[Finding]:
    """The findings for every operator that the device claims to have."""
    request = _request(plugin, kind, index)
    try:
        record = _record_for(request, plugin)
    except OSError as error:
        raise ResourceError(f"cannot read {error.filename}: {error.strerror}") from error
    with contextlib.suppress(*DAMAGED_JSON):
        outcome = json.loads(record.read_text())
        # InfiniRT does not tell the driver's version, but another driver has other libraries.
        if _states(outcome["libraries"]) == outcome["states"]:
            return [Finding(*row) for row in outcome["rows"]]
    try:
        outcome = _run_trials(request)
    except OSError as error:
        raise ResourceError(f"cannot run its trials: {error}") from error
    findings = [Finding(*row) for row in outcome["rows"]]
    _check_addition(findings)
    # Without a writable cache, the trials just run each time.
    with contextlib.suppress(OSError, ResourceError):
        record.parent.mkdir(parents=True, exist_ok=True)
        with replacing(record) as file:
            file.write(json.dumps(outcome).encode())
    return findings


def routes_file(plugin: Plugin, kind: str, index: int) -> bytes:
    """Where the fastest routes are kept, for as long as the findings hold. Empty if nowhere."""
    try:
        record = _record_for(_request(plugin, kind, index), plugin)
        folder = Path(cache_folder("routes"))
        folder.mkdir(exist_ok=True)
        return os.fsencode(folder / f"{record.stem}-{record.stat().st_mtime_ns}.txt")
    except OSError:
        return b""


def ranked_slots(
    findings: list[Finding], kind: str, narrow: bool = False
) -> list[tuple[str, int, int, int, str]]:
    """The findings with ONNX's types, in the order in which calls too small to time prefer them.

    Slot 0 is InfiniOps' own kernel. That is the tuned one on an accelerator, but a plain loop on
    the CPU, where ATen's in the higher slots are far faster. With `narrow`, a slot may round the
    factors of float32 products, and the weights of 16-bit attention.
    """
    allowed = LOST_PRECISION if narrow else ""
    return [
        (
            f.name,
            ONNX_TYPES[f.operand],
            ONNX_TYPES[f.result],
            f.slot,
            "" if f.fault == allowed else f.fault,
        )
        for f in sorted(findings, key=lambda f: -f.slot if kind == "cpu" else f.slot)
    ]
