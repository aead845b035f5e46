"""What `nox -s fuzz` and `nox -s sanitize` do. Results and findings go to build/fuzz/."""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import instrumented
from instrumented import CORES, HERE, ROOT

WORK = ROOT / "build" / "fuzz"
SEEDS, FINDINGS = WORK / "seeds", WORK / "findings"
TARGETS = ("onnx", "kiln", "schema")
# onnx's nine full-size networks, and reruns per instruction set.
SLOW = "alexnet or densenet or inception or resnet or shufflenet or squeezenet or vgg or zfnet"
SLOW += " or narrower"
ENGINE = ("tests/onnx", "tests/ops", "tests/optimizer", "tests/cpu")
CONCURRENT = (
    "tests/api/test_faults.py",
    "tests/api/test_sessions.py",
    "tests/fuzz/test_long_nodes.py::test_long_tasks_give_the_same_on_any_number_of_threads",
)
PYTEST = (sys.executable, "-m", "pytest", "-q", "--capture=sys")  # A report must outlive a crash.


def logged(name, words, environment):
    """Runs a command, and shows the end of its log. Returns whether it succeeded."""
    WORK.mkdir(parents=True, exist_ok=True)
    path, began = WORK / f"{name}.log", time.monotonic()
    print(f"{name}: started, see {path}", flush=True)
    with path.open("w") as log:
        options = {"env": environment, "cwd": ROOT, "stdout": log, "stderr": log}
        child = subprocess.Popen([*map(str, words)], **options)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    wall, cpu = (time.monotonic() - began) / 60, (usage.ru_utime + usage.ru_stime) / 60
    lines = path.read_text(errors="replace").splitlines()[-40 if status else -1 :]
    verdict = f"{'FAILED' if status else 'clean'} after {wall:.1f} minutes, {cpu:.1f} of CPU"
    print(*lines, f"{name}: {verdict}", sep="\n", flush=True)
    return status == 0


def together(commands, environment):
    """Runs the named commands, each with a core to itself. Returns whether all succeeded."""
    with ThreadPoolExecutor(CORES) as pool:
        runs = [pool.submit(logged, *command, environment) for command in commands.items()]
    return all(run.result() for run in runs)


def record_seeds(build):
    if SEEDS.exists():
        return True
    draft = SEEDS.with_suffix(".draft")
    words = (*PYTEST, "-p", "seeds", f"--seeds={draft}", "-k", f"not ({SLOW})", *ENGINE)
    return logged("seeds", words, build.python) and draft.rename(SEEDS)


def fuzz(options):
    build, commands = instrumented.address(), {}
    if options.replay:
        words = (sys.executable, HERE / "targets.py", *options.replay)
        return logged("replay", words, build.python)
    # In one long process this check only slows things down: see trials.CALLS_PER_CHILD.
    long_lived = f"{build.python['ASAN_OPTIONS']} detect_stack_use_after_return=0"
    for name in TARGETS:
        target = (sys.executable, HERE / "targets.py", name, WORK, options.minutes)
        commands[name] = ("env", f"ASAN_OPTIONS={long_lived}", *target)
    numbers = options.first, options.mutants
    commands["mutants"] = (sys.executable, HERE / "mutants.py", SEEDS, FINDINGS, *numbers)
    chosen = {name: commands[name] for name in options.only or commands}
    return record_seeds(build) and together(chosen, build.python)


def sanitize(options):
    halves = {"quick": f"not ({SLOW})", "slow": SLOW}
    suites = {
        "address": {name: ("-k", chosen, *ENGINE) for name, chosen in halves.items()},
        # ThreadSanitizer's own thread polls, so that no process is ever idle.
        "thread": {"python": ("-k", "not an_idle_model", *CONCURRENT)},
    }
    passed = True
    for name in options.only or suites:
        build = getattr(instrumented, name)()
        ctest = ("ctest", "--test-dir", build.folder, "--output-on-failure", f"-j{CORES}")
        passed &= logged(f"{name}-cpp", (*ctest, "--no-tests=error"), build.native)
        parts = {f"{name}-{part}": (*PYTEST, *words) for part, words in suites[name].items()}
        passed &= together(parts, build.python)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = parser.add_subparsers(required=True)
    task = tasks.add_parser("fuzz")
    task.add_argument("--only", nargs="+", choices=[*TARGETS, "mutants"])
    task.add_argument("--minutes", type=float, default=15, help="for each libFuzzer target")
    task.add_argument("--mutants", type=int, default=20_000)
    task.add_argument("--first", type=int, default=0, help="the number of the first mutant")
    task.add_argument("--replay", nargs=2, metavar=("TARGET", "FILE"), help="try one finding")
    task.set_defaults(run=fuzz)
    task = tasks.add_parser("sanitize")
    task.add_argument("--only", nargs="+", choices=["address", "thread"])
    task.set_defaults(run=sanitize)
    options = parser.parse_args()
    return not options.run(options)


if __name__ == "__main__":
    sys.exit(main())
