"""Builds Graphkiln under sanitizers, and gives the environment in which Python uses that build."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import atheris
import nanobind

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CORES = len(os.sched_getaffinity(0))


def _tool(name):
    found = shutil.which(f"{name}-19") or shutil.which(name)
    return found or sys.exit("Install these first: clang-19, libclang-rt-19-dev, llvm-19.")


def _build(folder, sanitizers):
    """Leaves a package `graphkiln` in the folder, of links to the sources and the new module."""
    if not (folder / "build.ninja").exists():
        settings = {
            "CMAKE_CXX_COMPILER": _tool("clang++"),
            "SANITIZERS": sanitizers,
            "Python_EXECUTABLE": sys.executable,
            "nanobind_ROOT": nanobind.cmake_dir(),
        }
        defines = (f"-D{name}={value}" for name, value in settings.items())
        subprocess.run(["cmake", "-GNinja", "-S", HERE, "-B", folder, *defines], check=True)
    subprocess.run(["cmake", "--build", folder, f"-j{CORES}"], check=True)
    package = folder / "graphkiln"
    shutil.rmtree(package, ignore_errors=True)
    package.mkdir()
    sources = (p for p in (ROOT / "src" / "graphkiln").iterdir() if p.suffix != ".so")
    for path in (*sources, *folder.glob("_core*.so")):
        (package / path.name).symlink_to(path)


class Build:
    """An up-to-date build. Python itself is not instrumented, so it preloads the `runtime`."""

    def __init__(self, name, sanitizers, runtime, **options):
        self.folder = ROOT / "build" / name
        _build(self.folder, sanitizers)
        self.native = os.environ | options
        paths = (self.folder, HERE, ROOT / "tests" / "support")
        self.python = self.native | {
            "LD_PRELOAD": str(runtime),
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "OPENBLAS_NUM_THREADS": "1",
            # Python frees little at exit.
            "LSAN_OPTIONS": "detect_leaks=0",
        }


def _common_options():
    symbolizer = _tool("llvm-symbolizer")
    return f"halt_on_error=1 allocator_may_return_null=1 external_symbolizer_path={symbolizer}"


def address():
    """AddressSanitizer and UBSan, with the coverage counters that guide libFuzzer."""
    return Build(
        "asan",
        "address,undefined",
        Path(atheris.path(), "asan_with_fuzzer.so"),
        ASAN_OPTIONS=f"{_common_options()} handle_abort=1 quarantine_size_mb=32",
        UBSAN_OPTIONS="halt_on_error=1 print_stacktrace=1",
    )


def thread():
    question = f"-print-file-name=libclang_rt.tsan-{os.uname().machine}.so"
    runtime = subprocess.check_output([_tool("clang++"), question], text=True).strip()
    # The pool starts new threads in a forked child.
    return Build("tsan", "thread", runtime, TSAN_OPTIONS=f"{_common_options()} die_after_fork=0")
