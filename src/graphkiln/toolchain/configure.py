"""Resolves the options and checks the ABI before a build, for CMake and `nox -s check-abi`."""

import argparse
import dataclasses
import functools
import json
import re
import sys
import sysconfig
import tomllib
from pathlib import Path

from . import checks, elf, options, probe
from .options import OPTIONS, OptionError, Settings
from .stack import Record, Stack, gather, provided_layout

_MANIFEST = Path(__file__).parents[3] / "third_party" / "manifest.toml"
# What CMake, its modules and scikit-build-core take on the same command line.
_FOREIGN = re.compile(r"(CMAKE|CTEST|SKBUILD|BUILD|NB|Python3?|PYTHON)_.*|.*_(ROOT|DIR)")


def _is_meant_for_us(name: str) -> bool:
    return not _FOREIGN.fullmatch(name) or options.nearest(name) is not None


def _record(stack: Stack) -> Record:
    """What an installed package needs to know. The CPU build names no path."""
    settings, python = stack.settings, stack.interpreter
    record = dataclasses.replace(stack.record, python=python.version)
    kept = ["INFINI", "TYPE", "BACKTRACE"]
    if settings.is_on("INFINI"):
        kept += ["PROVIDER_MODULES", *(name for name, each in OPTIONS.items() if each.at_run_time)]
        if settings["INFINIRT_ROOT"].value == settings["INFINIOPS_ROOT"].value:
            kept.remove("INFINIRT_ROOT")  # So that it follows when their shared prefix moves.
        record = dataclasses.replace(
            record,
            torch=python.torch_version,
            cxx11_abi=next(iter(checks.cxx11_abis(stack).values()), 1),
            tensor_layout=provided_layout(stack.libraries["InfiniRT"]),
        )
    return dataclasses.replace(record, options={name: settings[name].value for name in kept})


def _write(folder: Path, settings: Settings, record: Record) -> None:
    values = settings.plain()
    if record.cxx11_abi is not None:
        values["INFINIOPS_CXX11_ABI"] = str(record.cxx11_abi)
    lines = [f"set({OPTIONS[name].variable} [==[{value}]==])" for name, value in values.items()]
    if settings["TYPE"].origin != "default":
        lines.append(f"set(CMAKE_BUILD_TYPE {values['TYPE']})")
    (folder / "resolved.cmake").write_text("\n".join(lines) + "\n")
    (folder / "build.json").write_text(json.dumps(dataclasses.asdict(record), indent=2) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, help="a folder for resolved.cmake and build.json")
    parser.add_argument("definitions", nargs="*", metavar="NAME=value")
    arguments = parser.parse_args()
    given = dict(word.split("=", 1) for word in arguments.definitions)
    try:
        settings = options.resolve({n: v for n, v in given.items() if _is_meant_for_us(n)})
        print(*settings.notices(), sep="\n")
        python = settings["PYTHON"].value or sys.executable
        planned = Record(
            sysconfig.get_config_var("EXT_SUFFIX"), tomllib.loads(_MANIFEST.read_text())
        )
        stack = gather(settings, planned, functools.partial(probe.another_process, python), {})
    except (OptionError, elf.UnreadableError, probe.ProbeError) as error:
        print(error, file=sys.stderr)
        return 1
    findings = checks.run(stack)
    for finding in findings:
        print(finding, file=sys.stderr if finding.status == "failed" else sys.stdout)
    if checks.failures(findings):
        return 1
    if arguments.write:
        _write(arguments.write, settings, _record(stack))
    return 0
