"""Lets an MPI job enclose every run, once this process has joined one."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from graphkiln.model import Model

_Run = TypeVar("_Run", bound=Callable[..., Any])

enclosure: "Callable[[Model], AbstractContextManager[None]] | None" = None


def enclosed(run: _Run) -> _Run:
    """Decorates the `run` of a model, or of a session, which has its model as `_model`."""

    @functools.wraps(run)
    def in_step(self: Any, *arguments: Any, **named: Any) -> Any:
        if enclosure is None:
            return run(self, *arguments, **named)
        with enclosure(getattr(self, "_model", self)):
            return run(self, *arguments, **named)

    return cast(_Run, in_step)
