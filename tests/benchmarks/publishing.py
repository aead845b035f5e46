"""Writes a full benchmark run into docs/performance.md, as tables and a chart."""

import importlib.metadata
import os
import re
from pathlib import Path

from graphkiln import _core
from graphkiln.benchmark.results import is_build, mean_ratio
from graphkiln.cli.bench import milliseconds

DOCS = Path(__file__).parents[2] / "docs"
MEASURED = re.compile(r"(<!-- measured -->\n).*(<!-- end -->)", re.DOTALL)
ENGINES = ("Graphkiln", "ONNX Runtime", "OpenVINO")


def hardware(threads):
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    processor = facts.get("model name", os.uname().machine)
    if "cpu family" in facts:
        processor += f" (family {facts['cpu family']}, model {facts['model']})"
    kind = "virtual cores" if "hypervisor" in facts.get("flags", "") else "cores"
    version = importlib.metadata.version
    return (
        f"Measured on {len(os.sched_getaffinity(0))} {kind} of an {processor} with the "
        f"{_core.instruction_set()} kernels,\nand {threads} threads for each engine, against "
        f"ONNX Runtime {version('onnxruntime')} and OpenVINO {version('openvino')}."
    )


def table(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def per_engine(comparison, measure, cell):
    results = [comparison.ours, *(r for r in comparison.results if not is_build(r.engine))]
    return ["fails" if r.failure else cell(r.median(measure)) for r in results]


def times(ratio):
    return "none" if ratio is None else f"{ratio.value:.2f}×"


def with_interval(ratio):
    return [times(ratio), f"{ratio.low:.2f}–{ratio.high:.2f}" if ratio and ratio.interval else ""]


def speed_table(comparisons, engines=ENGINES):
    def row(name, c):
        error = f"{c.ours.error:.0e}" if c.ours.cosine is None else f"cos {c.ours.cosine:.3f}"
        return [name, *per_engine(c, "seconds", milliseconds), *with_interval(c.ratio()), error]

    rows = [row(*entry) for entry in comparisons.items()]
    rows.append(
        ["Geometric mean", "", "", "", *with_interval(mean_ratio(comparisons.values())), ""]
    )
    return table(["Model", *(f"{e}, ms" for e in engines), "Ratio", "95% interval", "Error"], rows)


def language_section(comparisons):
    versions = " and ".join(
        f"{package} {importlib.metadata.version(package)}"
        for package in ("onnxruntime-genai", "llama-cpp-python")
    )
    engines = ("Graphkiln", "onnxruntime-genai", "llama.cpp")
    return "## A language model", f"Against {versions}.", speed_table(comparisons, engines)


def start_table(comparisons):
    measures = ("first_seconds", "compiled_first_seconds")
    rows = [
        [
            name,
            *per_engine(c, measures[0], lambda seconds: f"{seconds * 1e3:.0f}"),
            *(times(c.ratio(measure=m)) for m in measures),
        ]
        for name, c in comparisons.items()
    ]
    means = (times(mean_ratio(comparisons.values(), measure=measure)) for measure in measures)
    rows.append(["Geometric mean", "", "", "", *means])
    return table(["Model", *(f"{e}, ms" for e in ENGINES), "Ratio", "Ratio from .kiln"], rows)


def memory_table(comparisons):
    def arena(ours):
        return f"{ours.arena_bytes / ours.lower_bound_bytes:.3f}" if ours.lower_bound_bytes else ""

    rows = [
        [name, *per_engine(c, "peak_bytes", lambda size: f"{size / 1e6:.0f}"), arena(c.ours)]
        for name, c in comparisons.items()
    ]
    return table(["Model", *(f"{e}, MB" for e in ENGINES), "Arena / lower bound"], rows)


def chart(comparisons):
    """A bar and its interval per model, on its own background, for light and dark pages."""
    ratios = {name: ratio for name, c in comparisons.items() if (ratio := c.ratio())}
    # An interval that is NaN never wins these comparisons.
    ends = {name: max(1, ratio.value, ratio.high) for name, ratio in ratios.items()}
    left, pitch = 140, 26
    unit = 410 / max(ends.values())
    bottom = 10 + pitch * len(ratios)
    parts = []
    for row, (name, ratio) in enumerate(ratios.items()):
        y, width = 10 + pitch * row, ratio.value * unit
        parts += [
            f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.0f}" height="19" fill="#c8553d"/>',
            f'<text x="{left + ends[name] * unit + 6:.0f}" y="{y + 14}">{times(ratio)}</text>',
        ]
        if ratio.interval:
            low, high = (f"{left + bound * unit:.0f}" for bound in (ratio.low, ratio.high))
            parts.append(f'<path d="M{low} {y + 10}H{high}" stroke="black" stroke-width="2"/>')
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


def publish(suites):
    both = suites["core"] | suites["wide"]
    sections = [
        hardware(next(iter(both.values())).threads),
        *(language_section(suites["language"]) if "language" in suites else ()),
        "## The core suite",
        "![Each model's speed over the faster peer's](performance.svg)",
        speed_table(suites["core"]),
        "## The wide suite",
        speed_table(suites["wide"]),
        "## From import to first result",
        start_table(suites["core"]),
        "## Peak memory",
        memory_table(suites["core"]),
    ]
    page = DOCS / "performance.md"
    text = "\n\n".join(sections)
    page.write_text(MEASURED.sub(lambda m: f"{m[1]}{text}\n{m[2]}", page.read_text()))
    (DOCS / "performance.svg").write_text(chart(both))
