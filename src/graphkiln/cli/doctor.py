"""`graphkiln doctor`: checks the installation, then tries each device."""

import argparse
import dataclasses
import importlib.metadata
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from graphkiln._base.names import printable
from graphkiln.cli.terminal import print_json, progress
from graphkiln.errors import Error
from graphkiln.toolchain import installation
from graphkiln.toolchain.checks import Finding, failures

_FEATURES = re.compile(r"\b(?:sse4_2|avx\w*|fma|f16c|amx\w*|asimd\w*|sve2?|i8mm|bf16)\b")
_TOLERANCE = 1e-4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _try_device(device: str) -> Iterator[Finding]:
    from graphkiln.cli import self_test

    for name, trial in self_test.TRIALS.items():
        try:
            differences = self_test.differences(trial, device)
        except Error as error:
            yield Finding(device, "failed", f"{name}: {error}")
            continue
        text = " and ".join(f"{value:.1e} from {peer}" for peer, value in differences.items())
        is_right = all(value <= _TOLERANCE for value in differences.values())
        yield Finding(device, "ok" if is_right else "failed", f"{name} differs by {text}")


def _other_owners(package: str) -> Iterator[Finding]:
    # An editable install may list none of the package's files, but it goes by the same name.
    owners = {found.name for found in importlib.metadata.distributions(name=package)}
    owners.update(importlib.metadata.packages_distributions().get(package, ()))
    for owner in sorted(owners - {"graphkiln"}):
        message = f"the distribution {owner} also owns this package, so either may be imported"
        yield Finding(package, "note", message, f"pip uninstall {owner}, then reinstall Graphkiln")


def main(arguments: argparse.Namespace) -> int:
    features = sorted(set(_FEATURES.findall(Path("/proc/cpuinfo").read_text())))
    record = installation.read_record()
    instruction_set, devices = None, []
    with progress("Checking the libraries") as show:
        findings, infini_devices = installation.diagnose()
        findings += _other_owners("pyinfinitensor")
        try:
            instruction_set = importlib.import_module("graphkiln._core").instruction_set()
        except ImportError as error:
            remedy = "mend what failed above, or reinstall Graphkiln"
            findings.append(Finding("extension", "failed", f"cannot be imported: {error}", remedy))
        else:
            devices = ["cpu"] if failures(findings) else ["cpu", *infini_devices]
        for device in devices:
            show(f"Trying {device}")
            findings += _try_device(device)

    if arguments.json:
        cpu = {"machine": platform.machine(), "features": features, "kernels": instruction_set}
        print_json(
            {
                "healthy": not failures(findings),
                "build": dataclasses.asdict(record),
                "cpu": cpu,
                "devices": devices,
                "findings": [dataclasses.asdict(finding) for finding in findings],
            }
        )
    else:
        built = " ".join(f"{name}={value}" for name, value in record.options.items() if value)
        lines = [
            f"Build:   {built or 'not recorded'}",
            f"CPU:     {platform.machine()} with {' '.join(features)}",
            f"Kernels: {instruction_set or 'none'}",
            f"Devices: {', '.join(devices) or 'none'}",
            "",
            *"\n".join(map(str, findings)).split("\n"),
        ]
        print(*map(printable, lines), sep="\n")
    return 1 if failures(findings) else 0
