"""What `verify` and `compile` say about a narrow precision."""

import collections
import math
from collections.abc import Mapping
from typing import Any

from graphkiln import Model
from graphkiln.cli.terminal import print_table
from graphkiln.precision import Report

_LAYERS_SHOWN = 8


def as_json(model: Model, report: Report) -> dict[str, Any]:
    return vars(report) | {
        "speedup": report.speedup,
        "layers": [layer._asdict() for layer in report.layers],
        "precision": model.precision,
        "layer_precisions": model.layer_precisions,
    }


def print_report(report: Mapping[str, Any]) -> None:
    errors, cosines, layers = report["errors"], report["cosines"], report["layers"]
    rows = ((name, f"{errors[name]:.1e}", f"{max(1 - cosines[name], 0):.1e}") for name in errors)
    print_table(("output", "error", "1 − cosine"), rows)
    if worst := [layer for layer in layers[:_LAYERS_SHOWN] if not math.isnan(layer["error"])]:
        print()
        cells = ((layer["node"], layer["precision"], f"{layer['error']:.1e}") for layer in worst)
        print_table(("layers that lose most", "precision", "own error"), cells, left=2)
    print(f"\nLayers that compute below float32: {len(layers) or 'none'}.")
    for precision, count in sorted(
        collections.Counter(report["layer_precisions"].values()).items()
    ):
        print(f"Layers kept at {precision}: {count}.")
    narrow, wide = report["seconds"] * 1e3, report["float32_seconds"] * 1e3
    print(
        f"A run takes {narrow:.4g} ms, and {wide:.4g} ms in float32: "
        f"{report['speedup']:.2f}× as fast (noise {report['noise']:.0%})."
    )
