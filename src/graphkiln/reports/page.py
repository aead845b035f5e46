"""A report as one HTML page that needs no other file."""

import importlib.resources
import json
from collections.abc import Mapping
from typing import Any

_SCRIPTS = ("elements.js", "graph.js", "memory.js", "page.js")


def _asset(name: str) -> str:
    return importlib.resources.files(__package__).joinpath("assets", name).read_text("utf-8")


def render(report: Mapping[str, Any]) -> str:
    # The model's names enter as JSON that cannot close its element, and are only ever set as text.
    data = json.dumps(report, separators=(",", ":")).replace("<", "\\u003c")
    page = _asset("page.html").replace("/*style*/", _asset("page.css"))
    return page.replace("/*script*/", "\n".join(map(_asset, _SCRIPTS))).replace("/*data*/", data)
