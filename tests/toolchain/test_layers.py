"""Includes point one way, down the table in docs/architecture.md."""

import re
from pathlib import Path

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
