"""The lists in docs/operators.md come from our registry and from ONNX Runtime's.

Run this file to bring them up to date.
"""

import textwrap
from collections import defaultdict
from pathlib import Path

import onnx.defs
import pytest
from harness import normal, single
from onnxruntime.capi import _pybind_state as runtime

import graphkiln
from graphkiln import _core

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARKER = "<!-- The rest is written by tests/ops/test_operator_list.py. -->\n"
FORMS = {
    "kernel": "Kernels",
    "view": "Views",
    "shape": "Settled with the shapes",
    "composite": "Composites",
    "body": "From the standard's function bodies",
}
MOST_REFUSED = 25


def type_of(domain, name):
    return f"{domain}.{name}".removeprefix(".")


def runtime_kernels():
    """The operators of ONNX Runtime's CPU, each with its oldest opset."""
    oldest = {}
    for kernel in runtime.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            name, since = type_of(kernel.domain, kernel.op_name), kernel.version_range[0]
            oldest[name] = min(since, oldest.get(name, since))
    return oldest


def reason_for(name):
    model, _ = single(name, normal(1))
    with pytest.raises(graphkiln.UnsupportedError) as refusal:
        graphkiln.load(model)
    return str(refusal.value).partition(f'{name} "node": ')[2]


def entries():
    """The domain, name and form of every operator of ours, the standard's or ONNX Runtime's CPU."""
    registry = {name: (since, form) for name, since, form in _core.operators()}
    for schema in onnx.defs.get_all_schemas():
        name = type_of(schema.domain, schema.name)
        registry.setdefault(name, (1, "body" if schema.all_function_opset_versions else "refused"))
    registry = dict.fromkeys(runtime_kernels(), (1, "refused")) | registry
    for qualified, (since, form) in sorted(registry.items()):
        domain, _, name = qualified.rpartition(".")
        if not domain.startswith("graphkiln"):
            yield domain or "ai.onnx", name if since == 1 else f"{name} ({since})", form


def page():
    domains = defaultdict(lambda: defaultdict(list))
    refused = defaultdict(list)
    for domain, name, form in entries():
        if form == "refused":
            reason = reason_for(name if domain == "ai.onnx" else type_of(domain, name))
            refused[domain, reason].append(name)
        else:
            domains[domain][form].append(name)
    parts = [PAGE.read_text().partition(MARKER)[0] + MARKER.rstrip()]
    for domain, forms in sorted(domains.items()):
        parts.append(f"## {domain}")
        for form in filter(forms.get, FORMS):
            parts.append(textwrap.fill(f"**{FORMS[form]}:** {', '.join(forms[form])}.", 100))
    rows = ["| Domain | Operators | The error says |", "|---|---|---|"]
    for (domain, reason), names in refused.items():
        rows.append(f"| {domain} | {', '.join(names)} | {reason} |")
    parts += ["## Refused", "\n".join(rows)]
    return "\n\n".join(parts) + "\n"


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "run: python tests/ops/test_operator_list.py"


def test_few_of_onnx_runtimes_operators_are_refused_and_each_with_advice():
    refused = runtime_kernels().keys() - {name for name, *_ in _core.operators()}
    assert len(runtime_kernels()) > 300
    assert len(refused) <= MOST_REFUSED
    assert [name for name in refused if "; " not in reason_for(name)] == []


def test_the_others_reach_back_as_far_as_in_onnx_runtime():
    theirs = runtime_kernels()
    assert [name for name, since, _ in _core.operators() if since > theirs.get(name, since)] == []


if __name__ == "__main__":
    PAGE.write_text(page())
