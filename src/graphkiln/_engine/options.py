"""The options of a load, checked."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from graphkiln import _core
from graphkiln._base.names import name_of, several
from graphkiln.errors import InputError, ModelError
from graphkiln.rewriting import Pass, Rule, builtin_names


class CustomKernels(NamedTuple):
    """What `graphkiln.custom` has for one type of node."""

    owner: object
    rule: object
    plan: Callable[..., object]
    claims: Callable[[_core.Node], bool] | None  # for a built-in operator


CUSTOM_KERNELS: dict[str, CustomKernels] = {}

PRECISIONS = {
    "32-bit": _core.Precision.BITS_32,
    "16-bit": _core.Precision.BITS_16,
    "8-bit": _core.Precision.BITS_8,
}
NARROW = ("16-bit", "8-bit")


def check_precision(precision: str | None, optimize: bool = True, device: str = "cpu") -> None:
    if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
        choices = ", ".join(f'"{name}"' for name in PRECISIONS)
        raise InputError(f"precision must be {choices} or None, not {precision!r}")
    if precision in NARROW and not optimize and device == "cpu":
        raise InputError(f'precision "{precision}" needs the optimizer, which is switched off')


def _check_rule(rule: Rule) -> None:
    """Refuses a pattern that could never match, since nothing else would tell."""
    if not callable(rule.replace) or not all(isinstance(text, str) for text in rule.patterns):
        raise InputError(f'rule "{rule.name}" must be a function, with patterns that are strings')
    known = {kind for kind, _, form in _core.operators() if form != "composite"}
    for text in rule.patterns:
        try:
            _core.Graph().simplify((), [(rule.name, text, rule.replace)])
        except ModelError as error:
            raise InputError(f'rule "{rule.name}": {error} in {text!r}') from None
        for kind in re.findall(r"([^ (),:?*]+)[ *]*\(", text):
            if kind not in known and kind not in CUSTOM_KERNELS:
                raise InputError(
                    f'rule "{rule.name}" can never match: {kind} is not an operator, or is one '
                    "that is replaced by others at import"
                )


class LoadOptions(NamedTuple):
    """The arguments of `load`, and the custom kernels that were registered at that moment."""

    threads: int
    optimize: bool
    rules: tuple[Rule, ...] = ()
    passes: tuple[Pass, ...] = ()
    disabled: tuple[str, ...] = ()
    kernels: tuple[tuple[str, CustomKernels], ...] = ()
    memory_limit: int | None = None
    mmap: bool = False
    precision: str | None = None
    layer_precisions: tuple[tuple[str, str], ...] = ()  # the exceptions, by the node's origin

    @staticmethod
    def checked(
        threads: int,
        optimize: bool,
        rules: Iterable[Rule],
        passes: Iterable[Pass],
        disable: Iterable[str],
    ) -> "LoadOptions":
        rules, passes, disabled = several(rules, Rule), several(passes), several(disable)
        if not all(isinstance(rule, Rule) for rule in rules):
            raise InputError("each of `rules` must come from graphkiln.rewriting.rule")
        if not all(map(callable, passes)):
            raise InputError("each of `passes` must be a function that takes a graph")
        if (rules or passes) and not optimize:
            raise InputError("rules and passes do not run with optimize=False")
        for rule in rules:
            _check_rule(rule)
        options = LoadOptions(
            threads, optimize, rules, passes, disabled, (*CUSTOM_KERNELS.items(),)
        )
        known = options.names()
        for name in disabled:
            if name not in known:
                raise InputError(f"no rule or pass is named {name!r}; there are {', '.join(known)}")
        return options

    def names(self) -> list[str]:
        """Every rule and pass that can be switched off."""
        return [*builtin_names(), *(rule.name for rule in self.rules), *map(name_of, self.passes)]

    @property
    def overrides_built_ins(self) -> bool:
        return any(entry.claims for _, entry in self.kernels)

    @property
    def planners(self) -> dict[str, Callable[..., object]]:
        return {kind: entry.plan for kind, entry in self.kernels}
