"""Runs the suites on each device of the prefix, and prints a table. `nox -s test-infini` ends so.

Usage: python table.py [--device NAME]... [MODEL]...
"""

import argparse
import sys
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))

import exports
import language
import numpy as np
import seeded
import suite
import torch
import transformers
import wide

import graphkiln
from graphkiln.benchmark import accuracy
from graphkiln.reports.timing import steps_of
from graphkiln.toolchain import installation

ENTRIES = suite.CORE | wide.WIDE | {"smollm2-int4": language.LANGUAGE["smollm2-int4"]}
del ENTRIES["forest"]  # InfiniOps has nothing for trees
TOLERANCE = 1e-3
PROMPT = 32  # tokens, for the model that comes with a text
TORCH_DEVICES = {"infini": "cpu", "cambricon": "mlu", "ascend": "npu", "moore": "musa"}
HOST_STEPS = {"upload", "download", "check", "check indices"}
HEADER = ("model", "result", "error", "calls", "ms", "PyTorch ms", "ratio")


def eager_module(name):
    """The module that a model was exported from, or None."""
    if name in ("minilm", "minilm-short", "minilm-ragged"):
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        bert = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
        return exports.FirstOutput(bert, ["input_ids", "attention_mask", "token_type_ids"])
    function = name.replace("-", "_")
    exporter = getattr(exports, function, None) or getattr(seeded, function, None)
    if exporter is None:
        return None
    with mock.patch("torch.onnx.export") as export:
        exporter(None)
    return export.call_args.args[0]


def eager_run(module, feeds, device):
    """A run from the host's arrays to the host's, like Graphkiln's."""
    kind, _, index = device.partition(":")
    place = torch.device(TORCH_DEVICES.get(kind, "cuda"), int(index) if index.isdecimal() else 0)
    module = module.eval().to(place)

    @torch.inference_mode()
    def run():
        tensors = [torch.from_numpy(array).to(place) for array in feeds.values()]
        if isinstance(module, exports.CachedDecoder):
            return [y.cpu() for y in module(*tensors[:3], tensors[3:])]
        return module(*tensors).cpu()

    return run


def best_milliseconds(runs, seconds=2):
    """Takes them in turns, so that a busy machine slows all alike."""
    best, deadline, rounds = [np.inf] * len(runs), time.monotonic() + seconds, 0
    while rounds < 3 or time.monotonic() < deadline:
        rounds += 1
        for i, run in enumerate(runs):
            start = time.perf_counter()
            run()
            best[i] = min(best[i], 1e3 * (time.perf_counter() - start))
    return best


def row(name, device):
    path, inputs = suite.obtain(name, ENTRIES)
    feeds = dict(np.load(inputs))
    if name in language.LANGUAGE:
        ids = feeds["ids"][None, :PROMPT]
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        feeds |= language.empty_cache(path.parent)
    expected = graphkiln.load(path).run(feeds)
    model = graphkiln.load(path, device, fallback="cpu")
    actual = model.run(feeds)
    error, least_cosine = accuracy.error(actual, expected), ENTRIES[name].min_cosine
    agrees = error <= TOLERANCE or accuracy.cosine(actual, expected) >= (least_cosine or 2)
    moved = sum(place.device != device for place in model.placement)
    result = "DIFFERS" if not agrees else f"{moved} nodes on cpu" if moved else "ok"
    calls = sum(step.kernel not in HOST_STEPS for step in steps_of(model, feeds))
    module = eager_module(name)
    eager = [eager_run(module, feeds, device)] if module else []
    ours, *theirs = best_milliseconds([lambda: model.run(feeds), *eager])
    beside = (f"{theirs[0]:.1f}", f"{ours / theirs[0]:.2f}") if theirs else ("", "")
    return name, result, f"{error:.0e}", calls, f"{ours:.1f}", *beside


def show(cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", action="append", help="default: all of the prefix")
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(ENTRIES))
    arguments = parser.parse_args()
    failed = False
    for device in arguments.device or installation.diagnose()[1]:
        print(f"\n{device}, beside PyTorch {torch.__version__}\n")
        show(HEADER)
        show(["---"] * len(HEADER))
        for name in arguments.models:
            try:
                cells = row(name, device)
            except graphkiln.Error as error:
                cells = name, f"FAILED: {str(error).splitlines()[0]}"
            failed |= cells[1].startswith(("FAILED", "DIFFERS"))
            show(cells)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
