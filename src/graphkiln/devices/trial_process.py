"""The child process that tries operators, so that one which crashes takes nothing with it.

It loads the libraries once and never opens the device. Its forks do, and each runs trials until
one of them ends it.
"""

import json
import os
import resource
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.devices.plugin import Plugin, Queue, Table
from graphkiln.devices.trials import all_trials
from graphkiln.errors import Error, ResourceError

_SECONDS_PER_TRIAL = 120


def _attempts(table: Table, kind: str, index: int, start: int) -> Iterator[dict[str, Any]]:
    """Announce each attempt from `start` on, then say how it went."""
    signal.alarm(_SECONDS_PER_TRIAL)
    queue = Queue(table, kind, index)
    attempts = [(trial, slot) for trial in all_trials() for slot in queue.slots(trial.name)]
    for trial, slot in attempts[start:]:
        signal.alarm(_SECONDS_PER_TRIAL)
        queue.round_trip([np.zeros(1)], lambda _: None)  # a fault can leave a device unusable
        yield {"trying": [trial.name, trial.operand, trial.result, slot]}
        try:
            yield {"fault": "" if trial.passes(queue, slot) else "gave a wrong result"}
        except ResourceError as error:
            yield {"fault": f"failed ({str(error).splitlines()[0]})"}
    yield {"finished": True}


def _fork(table: Table, kind: str, index: int, start: int) -> tuple[list[dict[str, Any]], str]:
    """The messages of one worker, and how it ended."""
    reader, writer = os.pipe()
    worker = os.fork()
    if worker == 0:
        try:
            with open(writer, "w", buffering=1) as pipe:
                try:
                    for message in _attempts(table, kind, index, start):
                        print(json.dumps(message), file=pipe)
                except ResourceError as error:
                    print(json.dumps({"error": str(error)}), file=pipe)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        messages = [json.loads(line) for line in pipe]
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    if code == -signal.SIGALRM:
        return messages, "did not finish"
    return messages, f"crashed ({signal.Signals(-code).name if code < 0 else f'status {code}'})"


def try_all(table: Table, kind: str, index: int) -> list[list[Any]]:
    """Rows of operator, operand type, result type, slot and fault; no fault is an empty string."""
    rows: list[list[Any]] = []
    while True:
        messages, ending = _fork(table, kind, index, len(rows))
        tried = [message["trying"] for message in messages if "trying" in message]
        faults = [message["fault"] for message in messages if "fault" in message]
        last = messages[-1] if messages else {}
        if not tried and "finished" not in last:
            raise ResourceError(last.get("error", f"a process that opened the device {ending}"))
        # Only a worker's first attempt is blamed for its end; a later one may be a victim.
        rows += [[*row, fault] for row, fault in zip(tried, faults or [ending], strict=False)]
        if "finished" in last:
            return rows


def main(request: dict[str, Any], report: Path) -> None:
    """Write the rows, or why there are none, to the report."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        table = Plugin(**request["plugin"]).load()
        outcome: Any = {"rows": try_all(table, request["kind"], request["index"])}
    except Error as error:
        outcome = {"error": str(error)}
    report.write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
