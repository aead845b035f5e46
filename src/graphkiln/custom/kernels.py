"""A kernel: when it applies, what memory it needs, and how it runs."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from graphkiln._base.names import name_of
from graphkiln.custom.specs import Layout
from graphkiln.errors import Error, InputError, ModelError

# An operator's arguments and fresh results by name: tensors as Specs, or in a run as arrays.
Operands: TypeAlias = dict[str, Any]
Needs: TypeAlias = tuple[Mapping[str, Layout], int]
# A tensor as the core tells it: type and shape, either of which may be unknown; None if left out.
Fact: TypeAlias = tuple[np.dtype[Any] | None, Sequence[Any] | None] | None


class Kernel(NamedTuple):
    name: str
    applies: Callable[[Operands], object]
    needs: Callable[[Operands], Needs]  # layouts by name, and bytes of workspace
    # Takes the Specs, the strides by name, the workspace's size, and the names of the tensors that
    # the result will be given. That is a function of those arrays, or a native call's description.
    prepare: Callable[[Operands, dict[str, tuple[int, ...]], int, list[str]], Any]


class Operand(NamedTuple):
    """One tensor of a kernel's call, as the core takes it."""

    input: int | None  # the node's input that it starts as
    output: int | None  # the node's output that it ends as
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int
    alignment: int


class Plan(NamedTuple):
    kernel: str
    operands: list[Operand]  # those that are only read come first
    workspace: int  # if there is one, it follows them
    run: Any


def by_name(
    function: Callable[..., Any], names: Iterable[str], written: Iterable[str] = ()
) -> Callable[[Operands], Any]:
    """Calls `function` with those operands that its parameters name, which must have `written`."""
    names = list(names)
    if not callable(function):
        raise InputError(f"{function!r} must be a function, of any of {', '.join(names)}")
    parameters = inspect.signature(function).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for parameter in parameters:
            if parameter.name not in names and parameter.default is parameter.empty:
                raise InputError(
                    f"{name_of(function)} takes {parameter.name}, "
                    f"which is not one of {', '.join(names)}"
                )
        names = [parameter.name for parameter in parameters if parameter.name in names]
    for name in written:
        if name not in names:
            raise InputError(f"{name_of(function)} must take {name}, and write its result there")
    return lambda operands: function(**{name: operands[name] for name in names})


def blame(culprit: str, error: Exception, kind: type[Error] = Error) -> NoReturn:
    """Tells what went wrong in a user's function as our own error."""
    # Its frames may hold arrays that only lasted for the call.
    traceback.clear_frames(error.__traceback__)
    known = isinstance(error, ValueError | Error)
    raise kind(f"{culprit}: {error if known else repr(error)}") from error


@contextlib.contextmanager
def blaming(culprit: str, kind: type[Error] = ModelError) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        blame(culprit, error, kind)


def python_kernel(
    name: str,
    run: Callable[[Operands], Any],
    applies: Callable[[Operands], object],
    layouts: Callable[[Operands], Mapping[str, Layout]],
    workspace: Callable[[Operands], int],
) -> Kernel:
    def prepare(specs: Operands, _: object, __: int, names: list[str]) -> Callable[..., None]:
        def call(*arrays: Any) -> None:
            result = run(specs | dict(zip(names, arrays, strict=True)))
            for item in result if isinstance(result, tuple) else (result,):
                if item is not None and not any(item is array for array in arrays):
                    raise ValueError("it must write into the arrays that it is given, not return")

        return call

    return Kernel(name, applies, lambda specs: (layouts(specs), workspace(specs)), prepare)
