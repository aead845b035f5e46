"""Includes point one way, down the table in docs/architecture.md. So do imports."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_includes_point_down():
    layers = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert (layers[0], layers[-1]) == ("python", "base")
    upward = [
        f"{path.relative_to(ROOT)} includes {target}/"
        for depth, layer in enumerate(layers)
        for path in (ROOT / "cpp" / layer).rglob("*.[ch]*")
        for target in re.findall(r'^#include "(\w+)/', path.read_text(), re.M)
        if target in layers[:depth]
    ]
    assert upward == []


def imports():
    """Pairs of a module and one of ours that it imports anywhere, even just for type checkers."""
    paths = {
        ".".join(path.relative_to(ROOT / "src").with_suffix("").parts): path
        for path in (ROOT / "src").rglob("*.py")
    }

    def found(name):
        return next((module for module in (name, f"{name}.__init__") if module in paths), None)

    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                targets = [found(alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                package = module.split(".")[: -node.level] if node.level else []
                base = ".".join(filter(None, [*package, node.module]))
                names = [f"{base}.{alias.name}" for alias in node.names if alias.name != "_core"]
                targets = [found(name) or found(base) for name in names]
            else:
                continue
            yield from ((module, target) for target in targets if target)


@pytest.mark.parametrize("depth", [None, 2], ids=["modules", "packages"])
def test_imports_form_no_circle(depth):
    graph = defaultdict(set)
    for pair in imports():
        module, target = (".".join(name.split(".")[:depth]) for name in pair)
        if module != target:
            graph[module].add(target)
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Its error names the circle.
    assert order.index("graphkiln.session") < order.index("graphkiln.model")
