"""Builds, checks and packages Graphkiln. `nox -l` lists the sessions; plain `nox` is what CI runs.

Words after `--` of the form NAME=value are build options (see docs/install.md). The others go to
the session's own tool: `nox -s test-api -- TYPE=Debug -k hub`. A tool that passes prints only its
warnings and its summary; `nox -v` shows the rest.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

ROOT = Path(__file__).parent
# Last on the path, so that the package's other modules shadow nothing.
sys.path.append(str(ROOT / "src" / "graphkiln"))

from toolchain import options  # noqa: E402

PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
BUILD_REQUIREMENTS = [*PROJECT["build-system"]["requires"], *PROJECT["dependency-groups"]["build"]]
RUN_REQUIREMENTS = [
    *PROJECT["project"]["dependencies"],
    *PROJECT["project"]["optional-dependencies"]["hub"],
]
LAST_OPTIONS = ROOT / "build" / "last-options.json"
GOOGLETEST = ROOT / "build" / "googletest"
WHEELHOUSE = ROOT / "wheelhouse"
CORES = len(os.sched_getaffinity(0))
MOST_TEST_WORKERS = 8  # Each collects all the tests, and holds onnx's cases in memory.

# The sessions share one environment and one build folder, which Workspace keeps.
nox.options.default_venv_backend = "none"
nox.options.sessions = ["build", "lint", "test-cpp", "test-onnx", "test-api"]


def resolve(session, remember=False):
    """The build options and the other words. Given no options, a session takes the last build's."""
    given, words = options.split_words(session.posargs)
    origin = "command line"
    if not given and not remember and LAST_OPTIONS.exists():
        given, origin = json.loads(LAST_OPTIONS.read_text()), "the last nox -s build"
    try:
        settings = options.resolve(given, origin=origin)
    except options.OptionError as error:
        session.error(str(error))
    if remember:
        LAST_OPTIONS.parent.mkdir(exist_ok=True)
        LAST_OPTIONS.write_text(json.dumps(given))
    if not settings["PYTHON"].value:
        active = os.environ.get("VIRTUAL_ENV")
        python = str(Path(active, "bin", "python")) if active else sys.executable
        settings["PYTHON"] = options.Setting(python, "the active environment, or nox's own")
    return settings, words


def announce(session, settings):
    for notice in settings.notices():
        session.log(notice)


def defines(values):
    # Every option, every time: CMake's cache would keep one that is left out.
    return [f"--config-setting=cmake.define.{name}={value}" for name, value in values.items()]


def folder_name(python):
    """What this interpreter's environment and build folder are called."""
    return f"nox-{hashlib.sha256(subprocess.check_output([python, '-VV'])).hexdigest()[:8]}"


def group(*names):
    return nox.project.dependency_groups(PROJECT, *names)


class Environment:
    """A virtual environment made from the target interpreter."""

    def __init__(self, session, python, folder):
        self.session, self.python = session, str(folder / "bin" / "python")
        self.variables = {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        if not Path(self.python).exists() or not (folder / "bin" / "pip").exists():
            session.run(python, "-m", "venv", "--clear", folder, log=False)
        self.site_packages = next(folder.glob("lib/python*/site-packages"))

    def run(self, tool, *words, **keywords):
        path = shutil.which(tool, path=self.variables["PATH"]) or tool
        return self.session.run(path, *words, env=self.variables, **keywords)

    def run_quietly(self, tool, *words, keep=r": warning: "):
        """Prints all the output if the tool fails, and otherwise the lines that match `keep`."""
        output = self.run(tool, *words, silent=True, log=False) or ""
        for line in filter(re.compile(keep).search, output.splitlines()):
            print(line, flush=True)

    def install(self, *words):
        self.run_quietly("python", "-m", "pip", "install", *words)


class Workspace(Environment):
    """The environment and build folder of one target interpreter, kept between runs."""

    # Whether this run of nox has built yet, and if so whether with the C++ tests.
    built_with_tests = None

    def __init__(self, session, *requirements, remember=False):
        self.settings, self.words = resolve(session, remember)
        target = self.settings["PYTHON"].value
        name = folder_name(target)
        self.build_folder = ROOT / "build" / name
        super().__init__(session, target, ROOT / ".nox" / name)

        # An Infini build must see the target's PyTorch and providers. pip must not, or it would
        # take the target's tools for installed.
        bridge = self.site_packages / "target.pth"
        bridge.unlink(missing_ok=True)
        self.install(*requirements)
        if self.settings.is_on("INFINI"):
            paths = "import sys; print(*sys.path[1:], sep='\\n')"
            bridge.write_bytes(subprocess.check_output([target, "-c", paths]))


def built(session, *requirements, cpp_tests=False, remember=False):
    """The workspace with an up-to-date editable install, which it makes once per run of nox."""
    space = Workspace(
        session, *BUILD_REQUIREMENTS, *RUN_REQUIREMENTS, *requirements, remember=remember
    )
    cpp_tests = cpp_tests or space.settings.is_on("TEST")
    if Workspace.built_with_tests in (True, cpp_tests):
        return space
    announce(session, space.settings)
    if cpp_tests:
        obtain_googletest(session)
    values = space.settings.plain() | {"TEST": "ON" if cpp_tests else "OFF"}
    session.log(f"Building in {space.build_folder.relative_to(ROOT)}")
    # With build isolation, the headers' paths would change and everything would recompile.
    space.run_quietly(
        *("python", "-m", "pip", "install", "-v", "--no-build-isolation", "--no-deps", "-e", "."),
        *(f"-Cbuild-dir={space.build_folder}", "-Ceditable.verbose=false", *defines(values)),
    )
    # Beside the sources, where mypy and editors look.
    shutil.copy(space.site_packages / "graphkiln" / "_core.pyi", ROOT / "src" / "graphkiln")
    Workspace.built_with_tests = cpp_tests
    return space


def obtain_googletest(session):
    """Unpacks the distribution's package into build/ unless GoogleTest is there. Needs no root."""
    probe = shlex.split(f"{os.environ.get('CXX', 'c++')} -E -xc++ -include gtest/gtest.h /dev/null")
    if (
        GOOGLETEST.exists()
        or Path("/usr/src/googletest").exists()
        or subprocess.run(probe, capture_output=True).returncode == 0
    ):
        return
    if not shutil.which("apt-get"):
        session.error("Install GoogleTest first: your distribution may call it gtest-devel.")
    GOOGLETEST.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=GOOGLETEST.parent) as folder, session.chdir(folder):
        Path("lists", "partial").mkdir(parents=True)
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={folder}/lists", f"-oDir::Cache={folder}"]
        # A broken third-party source fails the update, yet leaves the lists that we need.
        session.run(*apt, "update", silent=True, log=False, success_codes=[0, 100])
        session.run(*apt, "download", "googletest", silent=True, log=False)
        session.run("dpkg-deb", "-x", next(Path(folder).glob("*.deb")), "unpacked", log=False)
        Path("unpacked").rename(GOOGLETEST)


def cpp_files():
    folders = (ROOT / "cpp", ROOT / "tests", ROOT / "docs")
    return sorted(path for f in folders for glob in ("*.h", "*.cpp") for path in f.rglob(glob))


def pytest(session, *areas, workers=None):
    """Runs these folders of tests/, on every core unless words after -- are given."""
    space = built(session, *group("test"))
    if workers is None:
        workers = 0 if space.words else min(CORES, MOST_TEST_WORKERS)
    is_narrowed = any(Path(word.partition("::")[0]).parts[:1] == ("tests",) for word in space.words)
    folders = () if is_narrowed else (f"tests/{area}" for area in areas)
    flags = ("-q", f"-n{workers}", "--dist=worksteal")
    space.run("python", "-m", "pytest", *flags, *folders, *space.words, log=False)
    return space


@nox.session
def build(session):
    """Build incrementally, into the environment that the other sessions use."""
    built(session, remember=True)


@nox.session(name="options")
def show_options(session):
    """Print every build option with its value and where that came from."""
    settings, _ = resolve(session)
    print(settings.table())
    announce(session, settings)


@nox.session(name="check-abi")
def check_abi(session):
    """Check that Python, PyTorch, InfiniOps and InfiniRT fit together, without building."""
    space = Workspace(session, *PROJECT["build-system"]["requires"])
    values = [f"{name}={value}" for name, value in space.settings.plain().items()]
    space.run("python", "cpp/cmake/configure.py", *values, log=False)


@nox.session(name="install-python")
def install_python(session):
    """Install Graphkiln into the target interpreter (PYTHON, or the active environment)."""
    space = built(session)
    target = space.settings["PYTHON"].value
    with tempfile.TemporaryDirectory() as folder:
        space.run(
            *(
                "python",
                "-m",
                "pip",
                "wheel",
                "--no-build-isolation",
                "--no-deps",
                "-w",
                folder,
                ".",
            ),
            f"-Cbuild-dir={space.build_folder}",
            *defines(space.settings.plain() | {"TEST": "OFF"}),
            log=False,
        )
        Workspace.built_with_tests = False
        (wheel,) = Path(folder).iterdir()
        # pip would keep an installed build of the same version, whatever its options.
        session.run(target, "-m", "pip", "install", "-q", "--force-reinstall", "--no-deps", wheel)
        session.run(target, "-m", "pip", "install", "-q", wheel, *space.words)
    session.run(target, "-m", "graphkiln", "doctor")


@nox.session(name="test-cpp")
def test_cpp(session):
    """Run the C++ tests under CTest."""
    space = built(session, cpp_tests=True)
    flags = ("--output-on-failure", "--no-tests=error", f"-j{CORES}")
    summary = "" if space.words else r"tests passed|Total Test time"
    space.run_quietly("ctest", "--test-dir", space.build_folder, *flags, *space.words, keep=summary)


@nox.session(name="test-onnx")
def test_onnx(session):
    """Test operators and models against the ONNX standard."""
    pytest(session, "onnx", "ops", "optimizer", "cpu", "fuzz")


@nox.session(name="test-api")
def test_api(session):
    """Test the Python API, the command, the search, MPI jobs, devices and the toolchain."""
    areas = ("api", "cli", "compat", "custom", "docs", "search", "distributed", "devices")
    pytest(session, *areas, "pytorch", "toolchain")


@nox.session(name="test-infini")
def test_infini(session):
    """Test the Infini backend against the given prefixes. Fails without them."""
    if not resolve(session)[0].is_on("INFINI"):
        session.error("test-infini needs the prefixes: -- INFINIOPS_ROOT=... INFINIRT_ROOT=...")
    space = pytest(session, "infini", workers=0)  # There is one device.
    if not space.words:
        space.install(*group("bench"))
        space.run("python", "tests/infini/table.py", log=False)


@nox.session(name="test-neon")
def test_neon(session):
    """Cross-compile for AArch64, and test the tuned kernels under qemu-user."""
    compiler, emulator = "aarch64-linux-gnu-g++", "qemu-aarch64"
    if not shutil.which(compiler) or not shutil.which(emulator):
        session.error("Install these first: g++-aarch64-linux-gnu, qemu-user.")
    space, folder = built(session, *group("test")), ROOT / "build" / "neon"
    space.run("cmake", "-GNinja", "-Stests/neon", "-B", folder, f"-DCMAKE_CXX_COMPILER={compiler}")
    space.run("cmake", "--build", folder)
    space.variables["PYTHONPATH"] = str(ROOT / "tests" / "neon")
    rounding = ["tests/cpu/test_precision.py", "tests/cpu/test_attention_kernel.py"]
    integer = ("quantized", "nbits", "precision", "experts_and_states", "extremes")
    x86_only = "tests/cpu/test_precision.py::test_attention["  # ARM has no rounded attention
    # Naming an entry makes it an error if the processor's extension goes undetected.
    for processor, entries, tests in (
        ("cortex-a72", "", ["tests/cpu"]),
        ("neoverse-n1", "fixed8-dotprod", [f"tests/cpu/test_{name}.py" for name in integer]),
        ("max,sve=off", "fixed8-i8mm,fixed16-i8mm", rounding),
    ):
        forced = ["env", f"GRAPHKILN_MICRO_KERNELS={entries}"]
        runner = shlex.join([*forced, emulator, "-cpu", processor, str(folder / "runner")])
        emulated = ("-p", "emulation", "--runner", runner, f"-n{CORES}", "--dist=worksteal")
        # The runner takes no timeout, limit or Python kernel.
        served = "not (narrower or timeout or memory_limit or users_kernel)"
        space.run("pytest", "-q", *emulated, "-k", served, "--deselect", x86_only, *tests)


def instrumented(session, task):
    # An environment of its own: an installed Graphkiln would hide the instrumented one.
    settings, words = resolve(session)
    space = Environment(session, settings["PYTHON"].value, ROOT / ".nox" / "instrumented")
    space.install(*BUILD_REQUIREMENTS, *RUN_REQUIREMENTS, *group("fuzz"))
    obtain_googletest(session)
    space.run("python", "tests/fuzz/campaign.py", task, *words)


@nox.session
def fuzz(session):
    """Fuzz the readers and the schema parser, and run mutated models, under sanitizers."""
    instrumented(session, "fuzz")


@nox.session
def sanitize(session):
    """Run tests under AddressSanitizer, UBSan and ThreadSanitizer."""
    instrumented(session, "sanitize")


@nox.session
def lint(session):
    """Run ruff, mypy, clang-format and clang-tidy. Paths after -- narrow clang-tidy."""
    space = built(session, *group("lint"), cpp_tests=True)
    session.log("ruff, mypy and clang-format")
    space.run_quietly("ruff", "check")
    space.run_quietly("ruff", "format", "--check")
    space.run_quietly("mypy")
    space.run_quietly("clang-format", "--dry-run", "--Werror", *cpp_files())

    # Clang cannot read GCC's precompiled header, and without it finds any missing include.
    listing = (space.build_folder / "compile_commands.json").read_text()
    listing = re.sub(r" -include \S*cmake_pch\.hxx", "", listing)
    database = space.build_folder / "tidy"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(listing)
    commands = json.loads(listing)
    chosen = [Path(word).resolve() for word in space.words if Path(word).exists()] or [ROOT]
    compiled = {Path(command["file"]).resolve() for command in commands}
    files = [f for f in cpp_files() if f.resolve() in compiled]
    files = [f for f in files if any(map(f.resolve().is_relative_to, chosen))]
    session.log(f"clang-tidy on {len(files)} files")
    tidy = functools.partial(space.run_quietly, "clang-tidy", "--quiet", "-p", database)
    with ThreadPoolExecutor(CORES) as pool:
        runs = [pool.submit(tidy, file) for file in files]
    for run in runs:
        run.result()


@nox.session(name="format")
def format_sources(session):
    """Format the Python and C++ sources in place."""
    space = Workspace(session, *group("lint"))
    space.run("ruff", "check", "--fix-only")
    space.run("ruff", "format")
    space.run("clang-format", "-i", *cpp_files(), log=False)


@nox.session
def bench(session):
    """Time suites of models against other engines, or another build: -- core wide language."""
    space = built(session, *group("bench"))
    space.install("--no-deps", "openvino")  # Its one other dependency is its telemetry.
    if space.words[:1] == ["pytorch"]:
        space.run("python", "tests/benchmarks/compiled.py", *space.words[1:])
    else:
        space.run("python", "tests/benchmarks/run.py", *space.words)


@nox.session
def soak(session):
    """Mix models, shapes, threads and errors for ten minutes, and check results and memory."""
    space = built(session, *group("test"))
    space.variables["PYTHONPATH"] = str(ROOT / "tests" / "support")
    space.run("python", "tests/acceptance/soak.py", *space.words)


@nox.session
def agreement(session):
    """Check published models against ONNX Runtime, and generated text against PyTorch."""
    space = built(session, *group("bench"))
    space.variables["PYTHONPATH"] = str(ROOT / "tests" / "benchmarks")
    space.run("python", "tests/acceptance/agreement.py", *space.words)
    if not space.words:
        space.run("python", "tests/acceptance/generation.py")
        space.run("python", "tests/acceptance/families.py")


@nox.session
def libraries(session):
    """Run libraries written for ONNX Runtime on both engines, and test PyTorch's way in."""
    space = built(session, *group("bench", "test"))
    if not space.words:
        tests = ("tests/pytorch", "tests/devices/test_device_pytorch.py")
        space.run("python", "-m", "pytest", "-q", *tests)
    # Optimum needs an older transformers. Its environment has all else from the shared one.
    folder = ROOT / ".nox" / f"{space.build_folder.name}-libraries"
    own = Environment(session, space.settings["PYTHON"].value, folder)
    bridge = f"import site; site.addsitedir({str(space.site_packages)!r})\n"
    (own.site_packages / "shared.pth").write_text(bridge)
    own.install(*group("libraries"))
    # These ask for a desktop OpenCV and for torchaudio, and need neither.
    own.install("--no-deps", "rapidocr-onnxruntime==1.4.4", "silero-vad==6.3")
    own.variables["PYTHONPATH"] = str(ROOT / "tests" / "benchmarks")
    own.run("python", "tests/acceptance/libraries.py", *space.words)


@nox.session
def wheelhouse(session):
    """Gather in wheelhouse/ all that building and running need, for use without a network."""
    settings, words = resolve(session)
    # cmake and ninja are among them, even where the system has its own.
    requirements = [*BUILD_REQUIREMENTS, *RUN_REQUIREMENTS, *group("wheel"), "nox", *words]
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(session, settings["PYTHON"].value, Path(folder))
        environment.run("python", "-m", "pip", "wheel", "-q", "-w", WHEELHOUSE, *requirements)


@nox.session
def wheel(session):
    """Build the sdist, and from it a wheel, into dist/ with no network."""
    settings, _ = resolve(session)
    announce(session, settings)
    if not WHEELHOUSE.is_dir():
        session.error("There is no wheelhouse/: run `nox -s wheelhouse` first, with a network.")
    with tempfile.TemporaryDirectory() as folder:
        # Laid out like a clone, so that ccache sees the relative paths of `nox -s build`.
        source, drafts = Path(folder, "source"), Path(folder, "dist")
        name = folder_name(settings["PYTHON"].value)
        environment = Environment(session, settings["PYTHON"].value, source / ".nox" / name)
        offline = ("--no-index", "--find-links", WHEELHOUSE)
        environment.install(*offline, *BUILD_REQUIREMENTS, *group("wheel"))
        # With the temporary files in the folder too, one search finds any path of the build.
        environment.variables["TMPDIR"] = folder
        frontend = ("python", "-m", "build", "--no-isolation", "-o", drafts)
        environment.run_quietly(*frontend, "--sdist")
        (sdist,) = drafts.iterdir()
        session.run("tar", "-xf", sdist, "-C", source, "--strip-components=1", log=False)
        session.log(f"Building a wheel from {sdist.name}")
        values = settings.plain() | {"TEST": "OFF"}
        environment.run_quietly(
            *frontend, "--wheel", f"-Cbuild-dir=build/{name}", *defines(values), source
        )
        (draft,) = drafts.glob("*.whl")
        if settings["TYPE"].value == "Release" and not settings.is_on("BACKTRACE"):
            with zipfile.ZipFile(draft) as archive:
                for member in archive.namelist():
                    if os.fsencode(folder) in archive.read(member):
                        session.error(f"{member} holds a path of the build folder")
        if not settings.is_on("INFINI"):
            environment.run("auditwheel", "show", draft)
        shutil.copytree(drafts, ROOT / "dist", dirs_exist_ok=True)
        session.log(f"Wrote dist/{draft.name}")


@nox.session
def clean(session):
    """Remove what the other sessions made, except the wheelhouse and the cached models."""
    caches = [".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"]
    for name in ("build", "dist", ".nox", *caches):
        shutil.rmtree(ROOT / name, ignore_errors=True)
    (ROOT / "src" / "graphkiln" / "_core.pyi").unlink(missing_ok=True)
