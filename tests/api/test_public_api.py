"""What public_api.txt lists keeps working. Run this file to pin what has been added since."""

import argparse
import functools
import importlib
import inspect
from pathlib import Path

from graphkiln import cli
from graphkiln.toolchain.options import OPTIONS

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ("", ".custom", ".rewriting", ".search", ".distributed", ".generation", ".precision")
# What is public without being in the `__all__` of those.
FURTHER = {
    ".backend": "is_compatible prepare run_model run_node supports_device",
    ".memory": "Buffer MemoryPlan Stage",
    ".model": "Placement",
    ".session": "Session",
}
# These classes have more members, which are private.
DOCUMENTED = {
    "Graph": "nodes inputs outputs add constant replace",
    "Node": "type inputs outputs attributes origin rule",
    "Value": "name dtype shape constant producer users is_output",
    "Layout": "strides size alignment",
    "Report": "changes lines speedup",
}


def parameters(function):
    """Words such as "2:threads=None". One without "=" is required."""
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{p.kind.name.lower()}="
        elif p.name != "self":
            default = (
                "" if p.default is p.empty else "=..." if callable(p.default) else f"={p.default!r}"
            )
            yield f"{place}:" * (p.kind is not p.KEYWORD_ONLY) + p.name + default.replace(" ", "")


def described(name, item):
    if inspect.isfunction(item) or inspect.ismethod(item):
        yield f"{name}()", [*parameters(item)]
    elif not inspect.isclass(item):
        yield name, []
    elif issubclass(item, Exception):
        yield name, [base.__name__ for base in item.__mro__[1:-2]]
    elif item.__name__ in DOCUMENTED:
        yield name, [word for word in DOCUMENTED[item.__name__].split() if hasattr(item, word)]
    else:
        fields = getattr(item, "_fields", ())
        yield name, [f"{place}:{field}" for place, field in enumerate(fields)]
        for member in vars(item):
            if member not in fields and (member == "__call__" or not member.startswith("_")):
                yield from described(f"{name}.{member}", getattr(item, member))


def flags(command):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"graphkiln.cli.{command}").add_arguments(parser)
    for action in parser._actions:
        for flag in action.option_strings or [action.dest]:
            yield flag + "=" * (not action.required)
            yield from (f"{flag}={choice}" for choice in action.choices or ())


@functools.cache
def current():
    api = {}
    for suffix in (*MODULES, *FURTHER):
        module = importlib.import_module(f"graphkiln{suffix}")
        for name in FURTHER[suffix].split() if suffix in FURTHER else module.__all__:
            api.update(described(f"{module.__name__}.{name}", getattr(module, name)))
    api |= {f"command:{name}()": [*flags(name)] for name in cli.COMMANDS}
    return api | {f"option:{name}": [option.variable] for name, option in OPTIONS.items()}


def breaks(pinned, api):
    for name, *words in map(str.split, pinned.splitlines()):
        if name not in api:
            yield f"{name} is gone"
            continue
        # A required argument may gain a default.
        kept = {*api[name], *(word.partition("=")[0] for word in api[name])}
        yield from (f"{name} has lost {word}" for word in words if word not in kept)
        added = [word for word in api[name] if word not in words and name.endswith("()")]
        yield from (f"{name} now needs {word}" for word in added if "=" not in word)


def test_nothing_is_taken_away():
    assert [*breaks(PINNED.read_text(), current())] == []


def test_additions_pass_and_the_rest_does_not():
    pinned = "f() 0:a 1:b=1"
    assert not [*breaks(pinned, {"f()": ["0:a=0", "1:b=1", "c=2"], "g()": ["0:a"]})]
    for words in (["0:a"], ["0:a", "1:b=2"], ["0:a", "2:b=1"], ["0:a", "1:b=1", "c"]):
        assert [*breaks(pinned, {"f()": words})]
    assert [*breaks(pinned, {})] == ["f() is gone"]


if __name__ == "__main__":
    test_nothing_is_taken_away()
    PINNED.write_text("".join(" ".join([k, *v]) + "\n" for k, v in sorted(current().items())))
