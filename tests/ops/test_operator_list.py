"""The lists in docs/operators.md come from the registry. Run this file to bring them up to date."""

import textwrap
from collections import defaultdict
from pathlib import Path

import onnx.defs

from graphkiln import _core

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARKER = "<!-- The rest is written by tests/ops/test_operator_list.py. -->\n"
FORMS = {
    "kernel": "Kernels",
    "view": "Views",
    "shape": "Settled with the shapes",
    "composite": "Composites",
    "body": "From the standard's function bodies",
    "refused": "Refused",
}


def entries():
    """The domain, name and form of every operator that we have or that the standard has."""
    registry = {name: (since, form) for name, since, form in _core.operators()}
    for schema in onnx.defs.get_all_schemas():
        name = f"{schema.domain}.{schema.name}".removeprefix(".")
        registry.setdefault(name, (1, "body" if schema.all_function_opset_versions else "refused"))
    for qualified, (since, form) in sorted(registry.items()):
        domain, _, name = qualified.rpartition(".")
        if not domain.startswith("graphkiln"):
            yield domain or "ai.onnx", name if since == 1 else f"{name} ({since})", form


def page():
    domains = defaultdict(lambda: defaultdict(list))
    for domain, name, form in entries():
        domains[domain][form].append(name)
    parts = [PAGE.read_text().partition(MARKER)[0] + MARKER.rstrip()]
    for domain, forms in sorted(domains.items()):
        parts.append(f"## {domain}")
        for form in filter(forms.get, FORMS):
            parts.append(textwrap.fill(f"**{FORMS[form]}:** {', '.join(forms[form])}.", 100))
    return "\n\n".join(parts) + "\n"


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "run: python tests/ops/test_operator_list.py"


if __name__ == "__main__":
    PAGE.write_text(page())
