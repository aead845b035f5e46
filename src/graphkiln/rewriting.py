"""Rewrite rules and passes of your own, for `graphkiln.load`.

A rule replaces what a pattern matches. A pass is any function that edits a `Graph` in place; it
runs on the simplified graph, which is then simplified again. Both go by their function's name, and
both run again when the model is exported or saved, so they must do the same each time.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from graphkiln import _core
from graphkiln._base.names import name_of
from graphkiln._core import Graph, Node, Value

__all__ = ["Graph", "Node", "Pass", "Rule", "Value", "builtin_names", "rule"]

Pass: TypeAlias = Callable[[Graph], object]
Replacement: TypeAlias = Callable[..., Value | None]


class Rule(NamedTuple):
    """Where one of `patterns` matches, `replace(graph, **names)` gives an equal value, or None."""

    name: str
    patterns: tuple[str, ...]
    replace: Replacement


def rule(pattern: str, *more: str) -> Callable[[Replacement], Rule]:
    """Makes a rule of a function.

    A pattern is a tree of operators, written as calls:

        Mul(x, Sigmoid(x))   a name stands for any value, and for the same one wherever it recurs
        Div(x, 2)            a number stands for a scalar constant
        Mul(x, #scale)       # asks for any scalar constant, and $ for any constant
        mean:ReduceMean(x)   a label names an operator's result
        Conv(x, w, bias?)    ? lets an input be left out, and then it is None
    """
    return lambda replace: Rule(name_of(replace), (pattern, *more), replace)


def builtin_names() -> list[str]:
    """The built-in rules and passes, any of which `disable` can name."""
    return sorted(_core.rule_names())
