"""Builds the test plugin."""

import os
import subprocess
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent


def build(folder, version_skew=0):
    library = Path(folder, f"libhidden{version_skew}.so")
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    includes = [f"-I{HERE.parents[1] / 'cpp'}", f"-isystem{sysconfig.get_path('include')}"]
    command = [os.environ.get("CXX", "c++"), *flags, *includes, f"-DVERSION_SKEW={version_skew}"]
    subprocess.run([*command, HERE / "hidden_device.cpp", "-o", library], check=True)
    return str(library)
