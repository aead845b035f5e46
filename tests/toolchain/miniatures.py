"""Tiny libraries with the symbols by which the ABI checks tell the real ones apart."""

import functools
import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

HEADER = """
#include <string>
namespace infini::rt {
struct TensorView { std::string ToString() const; unsigned long ndim() const; };
namespace detail { struct ShapeStridesStorage { void Release(); }; }
}
namespace c10 { struct SmallVector { void grow(int); }; }
using namespace infini::rt;
"""


def compile_library(path, source, *flags, abi=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    words = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-shared", "-fPIC"]
    words += [f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-Wl,-soname,{path.name},--no-as-needed"]
    words += ["-o", path, "-xc++", "-", "-xnone", *flags]
    subprocess.run(words, input=source, text=True, check=True)
    return path


def configure(*definitions, path=()):
    """What CMake runs, with `path` added to the target interpreter's modules."""
    words = [sys.executable, ROOT / "cpp" / "cmake" / "configure.py", *definitions]
    return subprocess.run(words, env=with_path(*path), capture_output=True, text=True)


def with_path(*folders):
    folders = [*map(str, folders), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


class Miniatures:
    """Each method builds its folder once, and returns it."""

    def __init__(self, new_folder):
        self.new_folder = new_folder
        self.infinirt, self.infiniops, self.torch = map(
            functools.cache, (self.infinirt, self.infiniops, self.torch)
        )

    def infinirt(self, abi=1, old=False):
        source = HEADER + 'std::string TensorView::ToString() const { return "view"; }'
        if old:
            source += "unsigned long TensorView::ndim() const { return 1; }"
        prefix = self.new_folder("infinirt")
        compile_library(prefix / "lib" / "libinfinirt.so", source, abi=abi)
        return prefix

    def infiniops(self, old=False, aten=False, extra="", flags=()):
        source = HEADER + extra + 'std::string Name() { return "add"; }'
        if old:
            source += "int Rank(TensorView& view) { return view.ndim(); }"
        else:
            source += "void detail::ShapeStridesStorage::Release() {}"
        flags = [*flags, self.infinirt(old=old) / "lib" / "libinfinirt.so"]
        if aten:
            source += "void Grow(c10::SmallVector& vector) { vector.grow(1); }"
            flags.append(self.torch() / "torch" / "lib" / "libc10.so")
        prefix = self.new_folder("infiniops")
        compile_library(prefix / "lib64" / "libinfiniops.so", source, *flags)
        return prefix

    def torch(self, version="2.13.0", abi=1, parameter="int"):
        """A folder for PYTHONPATH."""
        package = self.new_folder("site") / "torch"
        declared = f"namespace c10 {{ struct SmallVector {{ void grow({parameter}); }}; }}"
        source = f"{declared} void c10::SmallVector::grow({parameter}) {{}}"
        library = compile_library(package / "lib" / "libc10.so", source)
        (package / "__init__.py").write_text(
            f"import ctypes\nctypes.CDLL({str(library)!r})\n__version__ = {version!r}\n"
            f"def compiled_with_cxx11_abi(): return {bool(abi)}\n"
        )
        return package.parent
