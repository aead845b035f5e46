"""Every instruction set and every entry of the micro-kernel table passes this folder's tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from graphkiln import _core

INSTRUCTION_SETS = ["baseline", "avx2", "avx512"]


def run_tests_with(leaving_out, **variables):
    words = ["-m", "pytest", "-qx", "-k", leaving_out, Path(__file__).parent]
    result = subprocess.run(
        [sys.executable, *words], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("cap", INSTRUCTION_SETS[: INSTRUCTION_SETS.index(_core.instruction_set())])
def test_narrower_instruction_sets(cap):
    run_tests_with("not narrower", GRAPHKILN_MAX_ISA=cap)


def chosen_with(names):
    script = (
        "from graphkiln import _core; print(*(k for k, v in _core.micro_kernels().items() if v))"
    )
    env = os.environ | {"GRAPHKILN_MICRO_KERNELS": names}
    return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)


def test_entries_that_others_outrank():
    waiting = {name for name, is_chosen in _core.micro_kernels().items() if not is_chosen}
    while names := ",".join(sorted(waiting)):
        run_tests_with("not narrower and not outrank", GRAPHKILN_MICRO_KERNELS=names)
        forced = waiting.intersection(chosen_with(names).stdout.split())
        assert forced
        waiting -= forced


def test_each_entry_can_be_forced():
    for name in _core.micro_kernels():
        assert name in chosen_with(name).stdout.split()


def test_an_entry_that_cannot_run_is_refused():
    assert 'names "int9", which is no kernel' in chosen_with("f32,int9").stderr
