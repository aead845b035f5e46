"""Shows a family of values, such as the tensors of a key/value cache, as one row."""

import collections
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Row = TypeVar("Row")

_FEWEST = 4
_FIELD = re.compile(r"([0-9]{1,9}|(?<![a-z])(?:key|value)(?![a-z]))")


def _braces(choices: Sequence[str]) -> str:
    if len(choices) == 1:
        return choices[0]
    if len(choices) > 2 and choices[0].isdecimal():
        first = int(choices[0])
        if list(choices) == [str(first + step) for step in range(len(choices))]:
            return f"{{{choices[0]}..{choices[-1]}}}"
    return f"{{{','.join(choices)}}}"


def _pattern(names: Sequence[str]) -> str | None:
    """What a shell would expand to exactly these names, which differ only in their fields."""
    columns = [list(dict.fromkeys(parts)) for parts in zip(*map(_FIELD.split, names), strict=True)]
    is_whole = math.prod(map(len, columns)) == len(set(names)) == len(names)
    return "".join(map(_braces, columns)) if is_whole and len(names) >= _FEWEST else None


def folded(
    rows: Iterable[Row], name: Callable[[Row], str], kind: Callable[[Row], object]
) -> list[tuple[str, list[Row]]]:
    """Groups rows of one `kind` under a name like "past.{0..29}.{key,value}". Others stay alone."""
    families = collections.defaultdict(list)
    for place, row in enumerate(rows):
        families[tuple(_FIELD.split(name(row))[::2]), kind(row)].append((place, row))
    groups = {}
    for family in families.values():
        if pattern := _pattern([name(row) for _, row in family]):
            groups[family[0][0]] = pattern, [row for _, row in family]
        else:
            groups.update((place, (name(row), [row])) for place, row in family)
    return [groups[place] for place in sorted(groups)]
