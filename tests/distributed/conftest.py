import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def mpiexec(tmp_path):
    """Runs Python on several ranks, from an empty folder."""

    def run(ranks, *words):
        launcher = Path(sys.executable).with_name("mpiexec")
        command = [launcher, "-n", ranks, sys.executable, *words]
        with subprocess.Popen(
            map(str, command),
            cwd=tmp_path,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as job:
            try:
                output, _ = job.communicate(timeout=300)
            finally:
                job.terminate()  # which, unlike a kill, mpiexec passes on to the ranks
        return job.returncode, output

    return run
