"""Facts about an interpreter. Runs inside it, as a script where need be: standard library only."""

from __future__ import annotations

import importlib
import json
import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import asdict, dataclass

_SECONDS_TO_IMPORT = 300
_MARKER = "graphkiln probe: "


class ProbeError(Exception):
    """The interpreter did not answer."""


@dataclass(frozen=True)
class Interpreter:
    executable: str
    binary: str
    version: str
    extension_suffix: str
    # Why each module that could not be imported failed.
    import_errors: dict[str, str]
    # The shared libraries in the process after those imports.
    loaded: list[str]
    torch_version: str | None = None
    torch_cxx11_abi: int | None = None
    torch_folder: str | None = None


def this_process(modules: Sequence[str]) -> Interpreter:
    """Imports `modules` in order, then describes this process."""
    errors = {}
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            errors[module] = f"{type(error).__name__}: {error}"
    with open("/proc/self/maps") as maps:
        files = {line.split(None, 5)[-1].strip() for line in maps}
    torch = sys.modules["torch"] if "torch" in modules and "torch" not in errors else None
    return Interpreter(
        executable=sys.executable,
        binary=os.path.realpath("/proc/self/exe"),
        version=platform.python_version(),
        extension_suffix=sysconfig.get_config_var("EXT_SUFFIX"),
        import_errors=errors,
        loaded=sorted(f for f in files if ".so" in os.path.basename(f) and os.path.isfile(f)),
        torch_version=str(torch.__version__) if torch else None,
        torch_cxx11_abi=int(torch.compiled_with_cxx11_abi()) if torch else None,
        torch_folder=os.path.join(torch.__path__[0], "lib") if torch else None,
    )


def another_process(python: str, modules: Sequence[str]) -> Interpreter:
    """The same of a new process of `python`, outside any build isolation."""
    environment = dict(os.environ)
    if "pip-build-env" in environment.get("PYTHONPATH", ""):
        for name in ("PYTHONPATH", "PYTHONNOUSERSITE"):
            environment.pop(name, None)
    try:
        child = subprocess.run(
            [python, __file__, *modules],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_TO_IMPORT,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProbeError(f"{python} did not answer: {error}") from error
    _, found, answer = child.stdout.partition(_MARKER)
    if not found:
        task = f" while importing {', '.join(modules)}" if modules else ""
        raise ProbeError(
            f"{python} ended with status {child.returncode}{task}: {child.stderr.strip()[-500:]}"
        )
    return Interpreter(**json.loads(answer.splitlines()[0]))


if __name__ == "__main__":
    if os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]  # The modules beside this one must not shadow the interpreter's.
    print(_MARKER + json.dumps(asdict(this_process(sys.argv[1:]))), flush=True)
