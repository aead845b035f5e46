"""The child process that tries operators, so that one which crashes takes nothing with it.

It loads the libraries once and never opens the device. Its forks do, and each runs trials until
one of them ends it.
"""

import functools
import json
import os
import resource
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.devices.plugin import BusyQueue, Plugin, Queue, Table
from graphkiln.devices.trials import Trial, all_trials
from graphkiln.errors import Error, ResourceError

_SECONDS_PER_TRIAL = 120

Rows = list[list[Any]]  # the fields of survey.Finding


def _libraries() -> list[str]:
    """The files whose code this process runs. With a device open, its driver is among them."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        mappings = [line.rstrip("\n").split(maxsplit=5) for line in maps]
    return sorted({m[-1] for m in mappings if "x" in m[1] and os.path.isfile(m[-1])})


def _attempts(table: Table, kind: str, index: int, rows: Rows) -> Iterator[dict[str, Any]]:
    """Announce each attempt that has no row yet, then say how it went."""
    signal.alarm(_SECONDS_PER_TRIAL)
    queue = Queue(table, kind, index)
    raced = {(name, slot) for name, _, _, slot, fault, _ in rows if not fault}

    busy_queue = functools.cache(lambda: BusyQueue(table, kind, index))

    def strays(trial: Trial, slot: int) -> bool:
        """Asked once of each implementation. The CPU has no streams."""
        if kind == "cpu" or (trial.name, slot) in raced:
            return False
        raced.add((trial.name, slot))
        try:
            return not trial.passes(busy_queue(), slot)
        except ResourceError:
            return True  # waiting for it is slow, but safe

    attempts = [(trial, slot) for trial in all_trials() for slot in queue.slots(trial.name)]
    for trial, slot in attempts[len(rows) :]:
        signal.alarm(_SECONDS_PER_TRIAL)
        queue.round_trip([np.zeros(1)], lambda _: None)  # a fault can leave a device unusable
        yield {"trying": [trial.name, trial.operand, trial.result, slot]}
        try:
            if trial.passes(queue, slot):
                outcome = [trial.shortfall(queue, slot), strays(trial, slot)]
            else:
                outcome = ["gave a wrong result", False]
        except ResourceError as error:
            outcome = [f"failed ({str(error).splitlines()[0]})", False]
        yield {"outcome": outcome}
    yield {"finished": _libraries()}


def _fork(table: Table, kind: str, index: int, rows: Rows) -> tuple[list[dict[str, Any]], str]:
    """The messages of one worker, and how it ended."""
    reader, writer = os.pipe()
    worker = os.fork()
    if worker == 0:
        try:
            with open(writer, "w", buffering=1) as pipe:
                try:
                    for message in _attempts(table, kind, index, rows):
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


def try_all(table: Table, kind: str, index: int) -> dict[str, Any]:
    """A row for each attempt, and the libraries that the attempts ran on."""
    rows: Rows = []
    while True:
        messages, ending = _fork(table, kind, index, rows)
        tried = [message["trying"] for message in messages if "trying" in message]
        outcomes = [message["outcome"] for message in messages if "outcome" in message]
        last = messages[-1] if messages else {}
        if not tried and "finished" not in last:
            raise ResourceError(last.get("error", f"a process that opened the device {ending}"))
        # Only a worker's first attempt is blamed for its end; a later one may be a victim.
        rows += [row + end for row, end in zip(tried, outcomes or [[ending, False]], strict=False)]
        if "finished" in last:
            return {"rows": rows, "libraries": last["finished"]}


def main(request: dict[str, Any], report: Path) -> None:
    """Write the rows, or why there are none, to the report."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        table = Plugin(**request["plugin"]).load()
        outcome = try_all(table, request["kind"], request["index"])
    except Error as error:
        outcome = {"error": str(error)}
    report.write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
