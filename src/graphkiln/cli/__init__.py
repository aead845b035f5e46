"""The `graphkiln` command.

A subcommand is a line in COMMANDS and a module of that name with `add_arguments(parser)` and
`main(arguments) -> int`. Only the chosen module is imported, so the command starts quickly and
`doctor` runs even where the extension does not load.
"""

import argparse
import importlib
import importlib.metadata
import io
import os
import signal
import sys
from collections.abc import Sequence

from graphkiln._base.names import printable
from graphkiln.errors import Error

COMMANDS = {
    "run": "run a model once and summarize its outputs",
    "generate": "answer a question with a language model, or chat with it",
    "bench": "time a model, alone or against other engines",
    "optimize": "write the simplified graph as standard ONNX",
    "compile": "write a .kiln file, which loads at once",
    "shard": "divide a model among the ranks of an MPI job",
    "inspect": "show what a model holds, and what a device cannot run",
    "profile": "time each node against the machine's peak",
    "verify": "compare a model's results with a reference's",
    "doctor": "check the installation and try each device",
}


def _version() -> str:
    try:
        return importlib.metadata.version("graphkiln")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="graphkiln", description="An ONNX inference engine.")
    parser.add_argument("--version", action="version", version=f"graphkiln {_version()}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name in words[:1]:
            module = importlib.import_module(f".{name}", __name__)
            module.add_arguments(subparser)
            subparser.set_defaults(main=module.main)
    return parser.parse_args(words)


def main(words: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status: 1 for a failure, 2 for wrong usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a letter of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _parse(sys.argv[1:] if words is None else words)
        status: int = arguments.main(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has gone, as `head` does. Without this, Python's own last flush complains.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, OSError, MemoryError, ImportError) as error:
        lines = f"{type(error).__name__}: {error}".split("\n")
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        if isinstance(error, ImportError):
            print("`graphkiln doctor` checks the installation.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
