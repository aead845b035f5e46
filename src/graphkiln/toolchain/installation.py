"""Checks the installed package against this machine, before the Infini plugin is loaded."""

import dataclasses
import functools
import json
import re
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from graphkiln.errors import UnsupportedError

from . import checks, elf, options, probe
from .checks import Finding
from .stack import Record, Stack, gather

_PLUGIN = "libgraphkiln_infini.so"
_HOW_TO_REBUILD = (
    "Rebuild it from its source folder against your InfiniOps and InfiniRT:\n"
    "  pip install --force-reinstall --no-deps . -C cmake.define.INFINI=ON"
    " -C cmake.define.INFINIOPS_ROOT=PREFIX -C cmake.define.INFINIRT_ROOT=PREFIX"
)


def _installed(pattern: str) -> list[Path]:
    # An editable install spreads the package over two folders.
    folders = sys.modules[__name__.partition(".")[0]].__path__
    return [path for folder in folders for path in sorted(Path(folder).glob(pattern))]


def read_record() -> Record:
    """What this package was built against. A build that was not installed has no record."""
    files = _installed("build.json")
    return Record(**json.loads(files[0].read_text())) if files else Record()


def _examine(
    describe: Callable[[Sequence[str]], probe.Interpreter],
) -> tuple[Stack | None, list[Finding]]:
    plugins = _installed(_PLUGIN)
    ours = {"the plugin": plugins[0]} if plugins else {}
    extensions = _installed(f"_core{sysconfig.get_config_var('EXT_SUFFIX')}")
    if extensions := extensions or _installed("_core.*so"):
        ours["the extension"] = extensions[0]
    suffix = extensions[0].name.removeprefix("_core") if extensions else ""
    record = dataclasses.replace(read_record(), extension_suffix=suffix)
    if record.options.get("INFINI") == "ON" and not plugins:
        message = f"this build had INFINI=ON, but {_PLUGIN} is gone"
        return None, [Finding("files", "failed", message, "reinstall Graphkiln")]
    try:
        recorded = record.options | {"INFINI": "ON" if plugins else "OFF"}
        stack = gather(options.resolve({}, recorded=recorded), record, describe, ours)
    except options.OptionError as error:
        return None, [Finding("options", "failed", str(error))]
    except elf.UnreadableError as error:
        return None, [Finding("files", "failed", str(error), "reinstall that file")]
    except probe.ProbeError as error:
        return None, [Finding("Python", "failed", str(error), "mend or reinstall those modules")]
    return stack, checks.run(stack)


def diagnose() -> tuple[list[Finding], list[str]]:
    """Runs every check without loading anything here. Also names the Infini devices built for."""
    stack, findings = _examine(functools.partial(probe.another_process, sys.executable))
    if not stack or "InfiniRT" not in stack.libraries:
        return findings, []
    package = stack.libraries["InfiniRT"].path.parent / "cmake/InfiniRT/InfiniRTConfig.cmake"
    text = package.read_text() if package.is_file() else ""
    found = re.search(r'InfiniRT_ENABLED_BACKENDS "(.*)"', text)
    backends = found[1].split(";") if found else ["cpu"]
    return findings, ["infini:cpu" if backend == "cpu" else backend for backend in backends]


class CheckedPlugin(NamedTuple):
    """To load it, import the modules, open the libraries, then open the path: each in order."""

    path: str
    modules: list[str]
    libraries: list[str]


@functools.cache
def checked_plugin() -> CheckedPlugin:
    """The Infini plugin, once it passes every check in this process. This imports its modules."""
    if not _installed(_PLUGIN):
        raise UnsupportedError(f'this Graphkiln has only the device "cpu". {_HOW_TO_REBUILD}')
    stack, findings = _examine(probe.this_process)
    if not stack or checks.failures(findings):
        problems = "\n".join(map(str, checks.failures(findings)))
        raise UnsupportedError(f"the Infini backend cannot be loaded:\n{problems}")
    plugin, extension = stack.libraries["the plugin"], stack.libraries.get("the extension")
    needed = [str(each.path) for each in stack.linker.order if each not in (plugin, extension)]
    return CheckedPlugin(str(plugin.path), stack.modules, needed)
