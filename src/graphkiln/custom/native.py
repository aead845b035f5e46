"""Operators from a shared library that was built against include/graphkiln/operator.h."""

import ctypes
import os
from pathlib import Path
from typing import Any

from graphkiln._base import convert
from graphkiln._base.files import checked_path
from graphkiln._core import Dim
from graphkiln.custom.abi import ENTRY_POINT, Entry, NativeCall, Question, Value, check
from graphkiln.custom.kernels import Kernel, Needs, Operands
from graphkiln.custom.operators import Operator, declare
from graphkiln.custom.schema import BUILT_IN, Parameter, Schema, parse
from graphkiln.custom.specs import FreeSize, Layout, Spec, Undecided
from graphkiln.errors import InputError


class _Message:
    """One value for each argument and fresh result, and a last one for the answer."""

    def __init__(self, schema: Schema, operands: Operands) -> None:
        parameters = [*schema.arguments, *schema.fresh]
        self.values = (Value * (len(parameters) + 1))()
        self.named = {parameter.name: self.values[i] for i, parameter in enumerate(parameters)}
        self.answer = self.values[len(parameters)]
        self._free: list[FreeSize] = []
        self._keep: list[object] = []
        for parameter in parameters:
            if operands.get(parameter.name) is not None:
                self._put(self.named[parameter.name], parameter, operands[parameter.name])

    def _put(self, value: Value, parameter: Parameter, given: Any) -> None:
        value.present = 1
        if parameter.is_tensor:
            value.dtype, value.count = convert.type_code(given.dtype), len(given.shape)
            for axis, size in enumerate(given.shape):
                if isinstance(size, FreeSize):
                    self._free.append(size)
                    value.symbols[axis] = len(self._free)
                else:
                    value.shape[axis] = size
        elif parameter.kind == "str" or parameter.is_list:
            items = given.encode(errors="surrogateescape") if parameter.kind == "str" else given
            item = {"str": ctypes.c_uint8, "int": ctypes.c_int64}.get(
                parameter.kind, ctypes.c_double
            )
            self._keep.append(array := (item * len(items))(*items))
            value.items, value.count = ctypes.addressof(array), len(items)
        elif parameter.kind == "float":
            value.real = given
        else:
            value.integer = given

    def spec(self, name: str) -> Spec:
        value = self.named[name]
        if not 0 < value.dtype < convert.SEQUENCE:
            raise ValueError(f"it gives {name} no type")
        # Of a size computed from free ones, nothing is known.
        sizes = (
            size if symbol == 0 else self._free[symbol - 1] if symbol > 0 else FreeSize(Dim())
            for size, symbol in zip(value.shape[: value.count], value.symbols, strict=False)
        )
        return Spec(convert.numpy_type(value.dtype), tuple(sizes))


class _Definition:
    def __init__(self, address: int) -> None:
        self._address = address
        self.entry = Entry.from_address(address)
        self._schema = parse(self.entry.schema.decode())

    def _ask(self, question: Question, kernel: int, operands: Operands) -> _Message:
        message = _Message(self._schema, operands)
        check(self.entry.ask(self._address, question, kernel, message.values, None))
        if not message.answer.present:
            raise Undecided
        return message

    def _shapes(self, arguments: Operands) -> list[Spec]:
        message = self._ask(Question.SHAPES, 0, arguments)
        return [message.spec(result.name) for result in self._schema.fresh]

    def _kernel(self, index: int) -> Kernel:
        def needs(specs: Operands) -> Needs:
            message = self._ask(Question.MEMORY, index, specs)
            layouts = {
                name: Layout(x.strides[: x.stride_count] or None, x.size or None, x.alignment)
                for name, x in message.named.items()
                if isinstance(specs[name], Spec)
            }
            return layouts, message.answer.size

        def prepare(
            specs: Operands, strides: dict[str, tuple[int, ...]], workspace: int, names: list[str]
        ) -> NativeCall:
            message = _Message(self._schema, specs)
            for name, steps in strides.items():
                message.named[name].operand = names.index(name)
                message.named[name].strides[: len(steps)] = steps
            message.answer.operand, message.answer.size = len(strides), workspace
            function = ctypes.cast(self.entry.ask, ctypes.c_void_p).value or 0
            values = ctypes.addressof(message.values)
            return NativeCall(function, self._address, Question.RUN, index, values, message)

        def applies(specs: Operands) -> object:
            return self._ask(Question.APPLIES, index, specs).answer.integer

        name = ctypes.string_at(self._ask(Question.NAME, index, {}).answer.items)
        return Kernel(name.decode(errors="replace"), applies, needs, prepare)

    def operator(self) -> Operator:
        op = Operator(self._schema)
        if self._schema.domain != BUILT_IN:
            op._set_rule(self._shapes)
        for index in range(self.entry.kernels):
            op._add(self._kernel(index))
        return op


def load_library(path: str | os.PathLike[str]) -> dict[str, Operator]:
    """Declares the operators of a shared library, and returns them by name."""
    try:
        first = getattr(ctypes.CDLL(os.path.abspath(checked_path(path))), ENTRY_POINT)
    except OSError as error:
        raise InputError(f"cannot load the library: {error}") from None
    except UnicodeDecodeError as error:  # from ctypes, which takes the loader's message for UTF-8
        reason = error.object.decode(errors="backslashreplace")
        raise InputError(f"cannot load the library: {reason}") from None
    except AttributeError:
        raise InputError(f'"{path}" defines no operator with this release\'s header') from None
    first.restype = ctypes.c_void_p
    operators, address = [], first()
    while address:
        definition = _Definition(address)
        operators.append(definition.operator())
        address = definition.entry.next
    return {op.schema.name: declare(op) for op in reversed(operators)}


def cmake_dir() -> Path:
    """Where `find_package(graphkiln)` finds the package."""
    return Path(__file__).parents[1] / "cmake"
