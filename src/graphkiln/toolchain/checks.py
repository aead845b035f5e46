"""The ABI checks. Each yields what it found; a failure names both sides and the remedy."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from . import elf
from .stack import Stack, cxx11_abi, expected_layout, provided_layout

Status = Literal["ok", "note", "failed"]
Verdicts = Iterator[tuple[Status, str, str]]

_SYMBOLS_SHOWN = 5
_REBUILD = "rebuild Graphkiln (pip install --force-reinstall, with the same options)"
# Two copies of these split state that has to be shared. Two of the others usually get along.
_SINGLE_RUNTIMES = {"libinfinirt", "libinfiniops", "libc10", "libtorch_cpu"}
_RUNTIMES = _SINGLE_RUNTIMES | {"libstdc++", "libcudart", "OpenMP"}


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    message: str
    remedy: str = ""

    def __str__(self) -> str:
        text = f"{self.status:<7}{self.check}: {self.message}"
        return f"{text}\n       Remedy: {self.remedy}." if self.remedy else text


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.status == "failed"]


def _unverified(stack: Stack, key: str, name: str, version: str) -> Verdicts:
    verified = stack.record.verified.get(key, [])
    if verified and not any(re.match(rf"{re.escape(v)}\b", version) for v in verified):
        yield "note", f"{name} {version} is not one we have verified ({', '.join(verified)})", ""


def _python(stack: Stack) -> Verdicts:
    python, ours = stack.interpreter, stack.record.extension_suffix
    target = f"{python.executable} (Python {python.version}) loads _core{python.extension_suffix}"
    if ours == python.extension_suffix:
        yield "ok", target, ""
        yield from _unverified(stack, "python", "Python", python.version)
    else:
        ours = f"this build's extension is _core{ours}" if ours else "no extension is installed"
        yield "failed", f"{ours}, but {target}", f"build with {python.executable} -m pip install"


def _machine(stack: Stack) -> Verdicts:
    if not stack.libraries:
        return
    machine = elf.read(Path(stack.interpreter.binary)).machine
    foreign = {name: each for name, each in stack.libraries.items() if each.machine != machine}
    for name, library in foreign.items():
        yield (
            "failed",
            f"{name} ({library.path}) is for {library.machine}, but Python runs on {machine}",
            f"install a build of {name} for {machine}",
        )
    if not foreign:
        yield "ok", machine, ""


def _torch(stack: Stack) -> Verdicts:
    if "torch" not in stack.modules:
        return
    python, built = stack.interpreter, stack.record.torch
    if python.torch_version is None:
        yield (
            "failed",
            f"InfiniOps or its providers need PyTorch, but {python.executable} cannot import it "
            f"({python.import_errors['torch']})",
            f"install torch{f'=={built}' if built else ''} there; when building, you can instead "
            "set PYTHON to the interpreter that has it",
        )
    elif built and built != python.torch_version:
        yield (
            "failed",
            f"Graphkiln was built with PyTorch {built}, but {python.executable} now has "
            f"{python.torch_version}",
            f"install torch=={built}, or rebuild InfiniOps with the new one and then {_REBUILD}",
        )
    else:
        yield "ok", python.torch_version, ""
        yield from _unverified(stack, "torch", "PyTorch", python.torch_version)


def _providers(stack: Stack) -> Verdicts:
    python = stack.interpreter
    for module in stack.providers:
        if module in python.import_errors:
            yield (
                "failed",
                f"{module} is listed as a provider, but {python.executable} cannot import it "
                f"({python.import_errors[module]})",
                "install it there, or list the right modules in INFINIOPS_PROVIDER_MODULES",
            )
        else:
            yield "ok", module, ""


def cxx11_abis(stack: Stack) -> dict[str, int]:
    """The ABI of each party that shows one. The hardest to rebuild comes first."""
    abis = {f"PyTorch {stack.interpreter.torch_version}": stack.interpreter.torch_cxx11_abi}
    for name in ("InfiniOps", "InfiniRT"):
        abis[f"{name} ({stack.libraries[name].path})"] = cxx11_abi(stack.libraries[name])
    if plugin := stack.libraries.get("the plugin"):
        shown = cxx11_abi(plugin)
        abis["Graphkiln's plugin"] = stack.record.cxx11_abi if shown is None else shown
    elif chosen := stack.settings["INFINIOPS_CXX11_ABI"].value:
        abis["INFINIOPS_CXX11_ABI"] = int(chosen)
    return {name: abi for name, abi in abis.items() if abi is not None}


def _cxx11_abi(stack: Stack) -> Verdicts:
    if "InfiniRT" not in stack.libraries or not (abis := cxx11_abis(stack)):
        return
    first, right = next(iter(abis.items()))
    for name, abi in abis.items():
        if abi != right:
            remedy = {
                "INFINIOPS_CXX11_ABI": f"set it to {right}, or leave it to be detected",
                "Graphkiln's plugin": _REBUILD,
            }.get(name, f"rebuild {name.split()[0]} with -D_GLIBCXX_USE_CXX11_ABI={right}")
            yield "failed", f"{name} has ABI {abi}, but {first} has ABI {right}", remedy
    if set(abis.values()) == {right}:
        yield "ok", f"{right} in {', '.join(name.partition(' (')[0] for name in abis)}", ""


def _tensor_layout(stack: Stack) -> Verdicts:
    if "InfiniRT" not in stack.libraries:
        return
    infinirt, infiniops = stack.libraries["InfiniRT"], stack.libraries["InfiniOps"]
    provided, expected = provided_layout(infinirt), expected_layout(infiniops)
    other_side = f"InfiniRT ({infinirt.path}) has {provided}"
    if expected not in (None, provided):
        pins = {name: stack.record.verified.get(name) for name in ("InfiniRT", "InfiniOps")}
        pair = " with ".join(f"{name} {pin['commit'][:12]}" for name, pin in pins.items() if pin)
        yield (
            "failed",
            f"InfiniOps ({infiniops.path}) was built for {expected}, but {other_side}",
            "set INFINIRT_ROOT to the InfiniRT that InfiniOps was built against"
            + (f"; we have verified {pair}" if pair else ""),
        )
    elif stack.record.tensor_layout not in (None, provided):
        built = stack.record.tensor_layout
        yield "failed", f"the plugin was built for {built}, but {other_side}", _REBUILD
    elif expected:
        yield "ok", f"InfiniOps and InfiniRT share {provided}", ""
    else:
        yield "note", "the symbols of InfiniOps do not show which InfiniRT it was built for", ""


def _linking(stack: Stack) -> Verdicts:
    for name, user in stack.linker.missing.items():
        yield (
            "failed",
            f"{user.path} needs {name}, which is not to be found",
            "install it, or add its folder to INFINIOPS_PROVIDER_LIBRARY_DIRS",
        )
    if stack.linker.missing or not stack.libraries:
        return  # Every symbol of a missing library would be listed too.
    unresolved = {name: stack.linker.unresolved(each) for name, each in stack.libraries.items()}
    for name, symbols in unresolved.items():
        if symbols:
            library, more = stack.libraries[name], len(symbols) - _SYMBOLS_SHOWN
            shown = "; ".join(map(elf.demangle, symbols[:_SYMBOLS_SHOWN]))
            yield (
                "failed",
                f"{name} ({library.path}) needs symbols that none of {', '.join(library.needed)} "
                f"has: {shown}{f'; and {more} more' if more > 0 else ''}",
                f"use the versions of those libraries that {name} was built against, or rebuild it",
            )
    if not any(unresolved.values()):
        yield "ok", "every library and symbol resolves", ""


def _newest(versions: Iterable[str]) -> str:
    return max(versions, key=lambda v: [*map(int, re.findall(r"\d+", v))], default="none")


def _symbol_versions(stack: Stack) -> Verdicts:
    satisfied = []
    for name, library in stack.libraries.items():
        for needed, versions in library.needed_versions.items():
            provider = stack.linker.provider(needed)
            if not provider or not provider.versions:
                continue
            if not (lacking := set(versions) - provider.versions):
                satisfied += versions
                continue
            wanted = _newest(lacking)
            family = wanted.rpartition("_")[0]
            newest = _newest(v for v in provider.versions if v.rpartition("_")[0] == family)
            yield (
                "failed",
                f"{name} ({library.path}) needs {wanted}, but the {needed} that this Python loads "
                f"({provider.path}) stops at {newest}",
                f"update that copy, put a newer one in LD_PRELOAD, or rebuild {name} against it",
            )
    if glibcxx := [version for version in satisfied if version.startswith("GLIBCXX_")]:
        yield "ok", f"{_newest(glibcxx)} is there", ""


def _runtime_copies(stack: Stack) -> Verdicts:
    copies: dict[str, set[str]] = {}
    for path in (*stack.linker.loaded, *(library.path for library in stack.linker.order)):
        # Wheels rename the copies that they bundle, as in libgomp-1a2b3c4d.so.1.
        stem = re.split(r"-[0-9a-f]{8}|\.so", path.name)[0]
        runtime = "OpenMP" if stem in ("libgomp", "libomp", "libiomp5") else stem
        if runtime in _RUNTIMES:
            copies.setdefault(runtime, set()).add(str(path.resolve()))
    doubled = {runtime: paths for runtime, paths in copies.items() if len(paths) > 1}
    for runtime, paths in doubled.items():
        yield (
            "failed" if runtime in _SINGLE_RUNTIMES else "note",
            f"one process would hold {len(paths)} copies of {runtime}: {', '.join(sorted(paths))}",
            "make the prefixes, provider modules and LD_LIBRARY_PATH agree on one",
        )
    if copies and not doubled:
        yield "ok", f"one each of {', '.join(sorted(copies))}", ""


_CHECKS: dict[str, Callable[[Stack], Verdicts]] = {
    "Python": _python,
    "architecture": _machine,
    "PyTorch": _torch,
    "provider modules": _providers,
    "C++11 ABI": _cxx11_abi,
    "InfiniRT layout": _tensor_layout,
    "linking": _linking,
    "symbol versions": _symbol_versions,
    "runtime copies": _runtime_copies,
}
# After one of these fails, whatever the linker finds is only a consequence.
_CAUSES = {"architecture", "PyTorch", "provider modules"}


def run(stack: Stack) -> list[Finding]:
    findings: list[Finding] = []
    for name, check in _CHECKS.items():
        if check is not _linking or _CAUSES.isdisjoint(f.check for f in failures(findings)):
            findings += (Finding(name, *verdict) for verdict in check(stack))
    return findings
