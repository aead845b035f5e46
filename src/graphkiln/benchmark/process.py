"""The harness's end of a worker."""

import pickle
import signal
import subprocess
import sys
from typing import Any, Self

from graphkiln.benchmark import worker
from graphkiln.errors import Error


class EngineError(Error):
    """An engine refused the model, failed on it, or died."""


class Process:
    """A worker that runs only while it answers, so that its spinning threads slow no other."""

    def __init__(self, engine: str, script: str = worker.__file__) -> None:
        python, self.engine = (engine, "graphkiln") if "/" in engine else (sys.executable, engine)
        self._child = subprocess.Popen(
            [python, "-P", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # Ctrl-C is ours to handle.
        )

    def ask(self, request: str, *arguments: Any) -> Any:
        child = self._child
        assert child.stdin and child.stdout
        child.send_signal(signal.SIGCONT)
        try:
            pickle.dump((request, arguments), child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()
            failure, reply = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise EngineError(f"its process ended with status {child.wait()}") from None
        child.send_signal(signal.SIGSTOP)
        if failure:
            raise EngineError(" ".join(failure.split()))
        return reply

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        self._child.communicate()
