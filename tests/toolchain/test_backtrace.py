import signal
import subprocess
import sys
from pathlib import Path

import pytest
from miniatures import ROOT, compile_library

CRASH = """
namespace kiln { [[gnu::noinline]] void crack() { *(volatile int*)nullptr = 1; } }
extern "C" void fire() { kiln::crack(); }
"""


@pytest.mark.skipif(
    not Path("/usr/include/elfutils/libdwfl.h").exists(), reason="BACKTRACE=ON needs libdw-dev"
)
def test_a_crash_prints_the_native_stack_and_still_ends_the_process(tmp_path):
    flags = ("-std=c++20", "-g1", ROOT / "cpp" / "debug" / "backtrace.cpp", "-ldw")
    library = compile_library(tmp_path / "libcrash.so", CRASH, *flags)
    script = f"import ctypes; ctypes.CDLL({str(library)!r}).fire()"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == -signal.SIGSEGV
    assert "kiln::crack() at " in run.stderr and "<stdin>:2" in run.stderr
