"""Opens the devices that a plugin drives. Imported only when a load asks for one."""

import ctypes
import os
import re

from graphkiln import _core
from graphkiln._base.imports import importing
from graphkiln._engine import guards
from graphkiln._engine.options import NARROW
from graphkiln.devices import survey
from graphkiln.devices.plugin import Plugin, Table, check
from graphkiln.errors import InputError, ResourceError, UnsupportedError
from graphkiln.toolchain.installation import checked_plugin

_NAME = re.compile(r"(?:infini:|(?!cpu\b))(?P<kind>[a-z]+)(?::(?P<index>[0-9]{1,6}))?")


def installed_plugin() -> Plugin:
    """The Infini plugin of this installation, once it has passed the ABI checks."""
    with importing:  # The checks import pyelftools.
        return Plugin(*checked_plugin())


def _default_index(table: Table, kind: str) -> int:
    """The ranks on a host take its devices in turn, and share them if there are too few."""
    if guards.rank_on_host == 0:
        return 0
    count = ctypes.c_int32()
    check(table.count(kind.encode(), ctypes.byref(count)))
    return guards.rank_on_host % count.value


def _forbid_task_queue(plugin: Plugin) -> None:
    """Calls that torch_npu holds back on the host would escape a wait for the device."""
    if "torch_npu" in plugin.modules and os.environ.setdefault("TASK_QUEUE_ENABLE", "0") != "0":
        raise ResourceError("InfiniRT cannot wait for torch_npu's queue: set TASK_QUEUE_ENABLE=0")


def open_device(
    name: str, fallback: bool, precision: str | None = None, afresh: bool = False
) -> _core.Device:
    """A device for one model, with the operators that its trials found to work.

    With `afresh` it times every route again, and does not go by those that it remembers.
    """
    parts = _NAME.fullmatch(name) if isinstance(name, str) else None
    if parts is None:
        raise InputError(f'a device is named like "cpu", "infini:cpu" or "nvidia:1", not {name!r}')
    kind = parts["kind"]
    plugin = installed_plugin()
    table = plugin.load()
    kinds = table.kinds.decode().split()
    if kind not in kinds:
        known = ", ".join(f'"infini:{k}"' if k == "cpu" else f'"{k}"' for k in kinds)
        raise UnsupportedError(
            f'there is no device "{name}": this build has "cpu", {known}. For another, rebuild '
            "Graphkiln against an InfiniRT and an InfiniOps that were built for it."
        )
    try:
        _forbid_task_queue(plugin)
        index = int(parts["index"]) if parts["index"] else _default_index(table, kind)
        findings = survey.findings_for(plugin, kind, index)
        strays = {(finding.name, finding.slot) for finding in findings if finding.strays}
        slots = survey.ranked_slots(findings, kind, precision in NARROW)
        routes = survey.routes_file(plugin, kind, index)
        address = ctypes.addressof(table)
        return _core.open_device(
            address, kind, index, strays, slots, name, fallback, routes, afresh
        )
    except ResourceError as error:
        raise ResourceError(f'cannot open the device "{name}": {error}') from None
