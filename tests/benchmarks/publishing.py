"""Writes a full benchmark run into docs/performance.md, as tables and a chart."""

import importlib.metadata
import os
import re
import statistics
from pathlib import Path

from graphkiln import _core

DOCS = Path(__file__).parents[2] / "docs"
MEASURED = re.compile(r"(<!-- measured -->\n).*(<!-- end -->)", re.DOTALL)
ENGINES = ("Graphkiln", "ONNX Runtime", "OpenVINO")


def hardware():
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    processor = facts.get("model name", os.uname().machine)
    if "cpu family" in facts:
        processor += f" (family {facts['cpu family']}, model {facts['model']})"
    kind = "virtual cores" if "hypervisor" in facts.get("flags", "") else "cores"
    version = importlib.metadata.version
    return (
        f"Measured on {len(os.sched_getaffinity(0))} {kind} of an {processor} with the "
        f"{_core.instruction_set()} kernels,\nagainst ONNX Runtime {version('onnxruntime')} and "
        f"OpenVINO {version('openvino')}."
    )


def table(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def per_engine(comparison, cell):
    return ["fails" if result.failure else cell(result) for result in comparison.results]


def times(ratio):
    return "none" if ratio is None else f"{ratio:.2f}×"


def mean_of(ratios):
    ratios = list(ratios)
    return times(None if None in ratios else statistics.geometric_mean(ratios))


def speed_table(comparisons):
    def row(name, c):
        error = f"{c.ours.error:.0e}" if c.ours.cosine is None else f"cos {c.ours.cosine:.3f}"
        spread = max(result.spread for result in c.results if not result.failure)
        milliseconds = per_engine(c, lambda result: f"{result.seconds * 1e3:.4g}")
        return [name, *milliseconds, times(c.ratio), f"{spread:.0%}", error]

    rows = [row(*entry) for entry in comparisons.items()]
    rows.append(
        ["Geometric mean", "", "", "", mean_of(c.ratio for c in comparisons.values()), "", ""]
    )
    return table(["Model", *(f"{e}, ms" for e in ENGINES), "Ratio", "Widest spread", "Error"], rows)


def start_table(comparisons):
    def ratios(c):
        return c.start_ratio(c.ours.first_seconds), c.start_ratio(c.ours.compiled_first_seconds)

    rows = [
        [name, *per_engine(c, lambda r: f"{r.first_seconds * 1e3:.0f}"), *map(times, ratios(c))]
        for name, c in comparisons.items()
    ]
    means = map(mean_of, zip(*map(ratios, comparisons.values()), strict=True))
    rows.append(["Geometric mean", "", "", "", *means])
    return table(["Model", *(f"{e}, ms" for e in ENGINES), "Ratio", "Ratio from .kiln"], rows)


def memory_table(comparisons):
    def arena(ours):
        return f"{ours.arena_bytes / ours.lower_bound_bytes:.3f}" if ours.lower_bound_bytes else ""

    rows = [
        [name, *per_engine(c, lambda r: f"{r.peak_bytes / 1e6:.0f}"), arena(c.ours)]
        for name, c in comparisons.items()
    ]
    return table(["Model", *(f"{e}, MB" for e in ENGINES), "Arena / lower bound"], rows)


def chart(comparisons):
    """One bar per model, on its own background so that it reads in light and dark pages."""
    ratios = {name: c.ratio or 0 for name, c in comparisons.items()}
    left, pitch = 110, 26
    unit = 440 / max(1, *ratios.values())
    bottom = 10 + pitch * len(ratios)
    parts = []
    for row, (name, ratio) in enumerate(ratios.items()):
        y = 10 + pitch * row
        parts += [
            f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{left}" y="{y}" width="{ratio * unit:.0f}" height="19" fill="#c8553d"/>',
            f'<text x="{left + max(ratio, 1) * unit + 6:.0f}" y="{y + 14}">{times(ratio)}</text>',
        ]
    par = f"{left + unit:.0f}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="620" height="{bottom + 26}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            f'<path d="M{par} 4V{bottom}" stroke="black"/>',
            f'<text x="{par}" y="{bottom + 16}" text-anchor="middle">the faster peer</text>',
            "</svg>\n",
        ]
    )


def publish(suite, one_thread, others):
    sections = [
        hardware(),
        "## Two threads",
        "![Each model's speed over the faster peer's](performance.svg)",
        speed_table(suite),
        "## One thread",
        speed_table(one_thread),
        "## Larger inputs and other models, on two threads",
        speed_table(others),
        "## From import to first result",
        start_table(suite),
        "## Peak memory",
        memory_table(suite),
    ]
    page = DOCS / "performance.md"
    text = "\n\n".join(sections)
    page.write_text(MEASURED.sub(lambda m: f"{m[1]}{text}\n{m[2]}", page.read_text()))
    (DOCS / "performance.svg").write_text(chart(suite))
