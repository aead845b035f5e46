"""Tables, notes and progress. Names come from untrusted files, so they are printed as text."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from graphkiln._base.names import printable


def note(text: str) -> None:
    """Tells the user something on stderr, which leaves stdout to the results."""
    print(printable(text), file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Aligns the first `left` columns to the left and the rest to the right. Cuts nothing."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="left" if index < left else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=10_000).print(table)


def print_json(report: object) -> None:
    """Prints strict JSON, in which NaN and the infinities become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [finite(value) for value in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(finite(report), indent=2))


@contextlib.contextmanager
def progress(
    text: str, animate: bool = True, logged: bool = False
) -> Iterator[Callable[[str], None]]:
    """Shows `text` on a terminal while the block runs, and yields a way to change it.

    If `logged`, a pipe or file gets each change as a line.
    """
    if not sys.stderr.isatty():
        yield note if logged else lambda _: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots", Text(printable(text)))
    with Live(spinner, console=Console(stderr=True), transient=True, auto_refresh=animate) as live:

        def update(text: str) -> None:
            spinner.update(text=Text(printable(text)))
            live.refresh()

        yield update
