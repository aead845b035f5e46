"""An operator's declaration, in PyTorch's notation."""

import ast
import contextlib
import keyword
import numbers
import re
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from graphkiln.errors import InputError

BUILT_IN = "onnx"  # the namespace of the standard's own operators
REQUIRED: Any = object()  # the default of an argument that has none
WORKSPACE = "workspace"

_KINDS = {
    **{kind: kind for kind in ("Tensor", "int", "float", "bool", "str")},
    "SymInt": "int",
    "Scalar": "float",
}
_NAME = r"[A-Za-z_][A-Za-z_0-9]*"
_LITERAL = r"""\[[^\]]*\]|"[^"]*"|'[^']*'|[-+.\w]+"""


class SchemaError(InputError):
    """A schema is malformed. The message points at the place."""


@dataclass(frozen=True)
class Parameter:
    """An argument or a result."""

    name: str
    kind: str  # Tensor, int, float, bool or str
    is_list: bool = False
    length: int | None = None
    optional: bool = False
    alias: str = ""  # of a tensor that is written in place
    keyword_only: bool = False
    default: Any = REQUIRED

    @property
    def is_tensor(self) -> bool:
        return self.kind == "Tensor"

    def convert(self, value: Any) -> Any:
        """An attribute's value as the declared type. Raises ValueError if it is not one."""
        if value is None and self.optional:
            return None
        if not self.is_list:
            return self._convert_item(value)
        if not isinstance(value, list | tuple):
            if self.length is None:
                raise ValueError(f"{self.name} must be a list of {self.kind}, not {value!r}")
            value = [value] * self.length
        if self.length not in (None, len(value)):
            raise ValueError(f"{self.name} must have {self.length} items, not {len(value)}")
        return tuple(map(self._convert_item, value))

    def _convert_item(self, value: Any) -> Any:
        if self.kind == "str" and isinstance(value, str):
            return value
        if self.kind == "float" and isinstance(value, numbers.Real):
            with contextlib.suppress(OverflowError):
                return float(value)
        if isinstance(value, numbers.Integral):
            if self.kind == "int" and -(2**63) <= int(value) < 2**63:
                return int(value)
            if self.kind == "bool" and value in (0, 1):
                return bool(value)
        raise ValueError(f"{self.name} must be of type {self.kind}, not {value!r}")


@dataclass(frozen=True)
class Schema:
    text: str
    domain: str
    name: str
    arguments: tuple[Parameter, ...]
    # A return that is written in place has its argument's name. Any other is "out", or "out0",
    # "out1" and so on, unless it is named.
    returns: tuple[Parameter, ...]

    @property
    def node_type(self) -> str:
        return self.name if self.domain == BUILT_IN else f"{self.domain}.{self.name}"

    @property
    def inputs(self) -> list[Parameter]:
        return [argument for argument in self.arguments if argument.is_tensor]

    @property
    def attributes(self) -> list[Parameter]:
        return [argument for argument in self.arguments if not argument.is_tensor]

    @property
    def fresh(self) -> list[Parameter]:
        """The returns that need memory of their own."""
        return [result for result in self.returns if not result.alias]

    @property
    def outputs(self) -> list[Parameter]:
        """A node's outputs: the returns, then the in-place arguments that are not among them."""
        returned = {result.alias for result in self.returns}
        return [*self.returns, *(x for x in self.inputs if x.alias and x.alias not in returned)]


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.start = 0  # of the token that was last taken or looked for
        self.names = {WORKSPACE}
        self.writers: dict[str, Parameter] = {}

    def fail(self, problem: str, at: int | None = None) -> NoReturn:
        column = self.start if at is None else at
        line = "".join(c if c.isprintable() else " " for c in self.text)
        raise SchemaError(f"{problem}, at column {column + 1}:\n  {line}\n  {' ' * column}^")

    def take(self, pattern: str) -> str:
        rest = self.text[self.position :]
        self.start = self.position + len(rest) - len(rest.lstrip())
        found = re.compile(pattern, re.ASCII).match(self.text, self.start)
        if found is None:
            return ""
        self.position = found.end()
        return found[0]

    def expect(self, pattern: str, what: str) -> str:
        return self.take(pattern) or self.fail(f"expected {what}")

    def schema(self) -> Schema:
        domain = self.take(rf"{_NAME}(\.{_NAME})*::").removesuffix("::") or "custom"
        if domain.split(".")[0] == "graphkiln":
            self.fail("this namespace is Graphkiln's own")
        name = self.expect(_NAME, "the operator's name")
        self.take(rf"\.{_NAME}")  # PyTorch's name for an overload
        self.expect(r"\(", '"("')
        arguments = self.arguments()
        self.expect("->", '"->"')
        returns = self.returns()
        if self.take(r"."):
            self.fail("expected the end")
        if not returns and not self.writers:
            self.fail("it must return a tensor, or write one in place")
        if domain == BUILT_IN and self.writers:
            self.fail("a built-in operator writes nothing in place", self.text.index("!"))
        return Schema(self.text, domain, name, tuple(arguments), tuple(returns))

    def arguments(self) -> list[Parameter]:
        arguments: list[Parameter] = []
        keyword_only = False
        if self.take(r"\)"):
            return arguments
        while True:
            if not keyword_only and self.take(r"\*"):
                keyword_only = True
                self.expect(",", "keyword-only arguments")
            argument = self.argument(keyword_only)
            follows_default = arguments and arguments[-1].default is not REQUIRED
            if follows_default and argument.default is REQUIRED and not keyword_only:
                self.fail(f"{argument.name} needs a default, since the argument before it has one")
            arguments.append(argument)
            if self.expect(r"[,)]", '"," or ")"') == ")":
                return arguments

    def argument(self, keyword_only: bool) -> Parameter:
        argument, alias_at = self.type()
        name = self.claim(self.expect(_NAME, "the argument's name"))
        argument = replace(argument, name=name, keyword_only=keyword_only)
        if argument.alias and self.writers.setdefault(argument.alias, argument) is not argument:
            self.fail(f"two arguments are marked {argument.alias}!", alias_at)
        if not self.take("="):
            return argument
        literal = self.expect(_LITERAL, "a default")
        try:
            return replace(argument, default=argument.convert(ast.literal_eval(literal)))
        # The last two are how Python's parser refuses deep nesting.
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            self.fail(f"{literal} is not a default that {name} can have")

    def type(self) -> tuple[Parameter, int]:
        word = self.expect(_NAME, "a type")
        if word not in _KINDS:
            self.fail(f"the type {word} is not one of {', '.join(_KINDS)}")
        alias, alias_at = "", self.start
        if word == "Tensor" and self.take(r"\("):
            alias, alias_at = self.expect(_NAME, "a name for the tensor, as in (a!)"), self.start
            self.expect("!", '"!": a result cannot be a view of an argument')
            self.expect(r"\)", '")"')
        brackets = self.take(r"\[\d{0,4}\]")
        if brackets and _KINDS[word] not in ("int", "float"):
            self.fail("only int and float come in lists")
        length = int(brackets[1:-1]) if brackets[1:-1] else None
        optional = bool(self.take(r"\?"))
        if optional and alias:
            self.fail("a tensor that is written in place cannot be optional")
        return Parameter("", _KINDS[word], bool(brackets), length, optional, alias), alias_at

    def claim(self, name: str, at: int | None = None) -> str:
        if name in self.names:
            self.fail(f"the name {name} is taken", at)
        if keyword.iskeyword(name):
            self.fail(f"{name} is a keyword of Python, so no call could name it", at)
        self.names.add(name)
        return name

    def returns(self) -> list[Parameter]:
        found: list[tuple[Parameter, int]] = []
        if not self.take(r"\("):
            found.append(self.result())
        elif not self.take(r"\)"):
            found.append(self.result())
            while self.expect(r"[,)]", '"," or ")"') == ",":
                found.append(self.result())
        returns: list[Parameter] = []
        several = sum(not result.alias for result, _ in found) > 1
        for result, at in found:
            if not result.alias:
                number = sum(not earlier.alias for earlier in returns) if several else ""
                returns.append(replace(result, name=self.claim(result.name or f"out{number}", at)))
            elif result.alias not in self.writers:
                self.fail(f"no argument is marked {result.alias}!", at)
            elif self.writers[result.alias] in returns:
                self.fail(f"{result.alias}! is returned twice", at)
            else:
                returns.append(self.writers[result.alias])
        return returns

    def result(self) -> tuple[Parameter, int]:
        result, at = self.type()
        if not result.is_tensor or result.optional:
            self.fail("a return must be a Tensor", at)
        return replace(result, name=self.take(_NAME)), at


def parse(text: str) -> Schema:
    if not isinstance(text, str):
        raise SchemaError(f"a schema is a string, not {type(text).__name__}")
    return _Parser(text).schema()
