"""Names of inputs, outputs and functions, checked and shown safely."""

from collections.abc import Iterable, Mapping
from typing import Any

from graphkiln.errors import InputError


def printable(text: object) -> str:
    """Spells out control characters, which a terminal would otherwise obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def quoted(name: object) -> str:
    return f'"{printable(name)}"'


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def several(given: Any, single: type = str) -> tuple[Any, ...]:
    """The items of an argument that takes a list, for which one item alone may stand."""
    try:
        items = iter((given,) if isinstance(given, single) else given)
    except TypeError:
        return (given,)
    return tuple(items)


def check_known(role: str, names: Iterable[object], known: Mapping[str, Any]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in known:
            listed = ", ".join(map(quoted, known)) or "none"
            raise InputError(f"the model has no {role} {quoted(name)}; its {role}s are {listed}")


def in_order(role: str, values: Mapping[str, Any], known: Mapping[str, Any]) -> list[Any]:
    """The values in the order of `known`, with None for those left out."""
    if not isinstance(values, dict) and not isinstance(values, Mapping):
        raise InputError(f"{role}s must be a dict by name, not {type(values).__name__}")
    if not values.keys() <= known.keys():
        check_known(role, values, known)
    return list(map(values.get, known))
