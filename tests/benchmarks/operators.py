"""Times single operators against ONNX Runtime's: `nox -s bench -- operators [OPERATOR...]`."""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import operator_cases
import operator_contrib_cases
import publishing
from onnx import helper, numpy_helper
from onnxruntime.capi._pybind_state import get_all_opkernel_def
from operator_inputs import Case, Fed, Random

import graphkiln
from graphkiln import _core

CASES = [case for row in operator_cases.TABLE + operator_contrib_cases.TABLE for case in row]
LIMIT = 1.5
ROUNDS, ROUND_SECONDS = 4, 0.01
TOLERANCE = 2e-4
PUBLISHED = re.compile(r"(<!-- operators -->\n).*(<!-- end of operators -->)", re.DOTALL)


class Timing(NamedTuple):
    title: str
    ours: float
    theirs: float
    agrees: bool

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def cells(self) -> list[str]:
        micros = (f"{seconds * 1e6:.0f}" for seconds in (self.ours, self.theirs))
        return [self.title, *micros, f"{self.ratio:.2f}"]


def shared_operators() -> set[str]:
    theirs = {
        f"{kernel.domain}.{kernel.op_name}".lstrip(".")
        for kernel in get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider"
    }
    return theirs & {name for name, *_ in _core.operators()}


def title_of(case: Case) -> str:
    types = [np.dtype(x.dtype).name for x in case.inputs if isinstance(x, Random)]
    return " ".join([case.operator, *types[:1], case.note]).strip()


def type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(type_of(value[0]))
    if isinstance(value, dict):
        keys = onnx.TensorProto.STRING if isinstance(min(value), str) else onnx.TensorProto.INT64
        return helper.make_map_type_proto(keys, type_of(np.float32(0)))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def model_of(case: Case) -> tuple[bytes, dict[str, Any]]:
    """The case's model and its feeds."""
    random = np.random.default_rng(0)
    names = ["" if x is None else f"x{i}" for i, x in enumerate(case.inputs)]
    results = [f"y{i}" for i in range(case.outputs)]
    domain, _, operator = case.operator.rpartition(".")
    node = helper.make_node(operator, names, results, domain=domain, **case.attributes)
    graph = helper.make_graph([node], "case", [], [onnx.ValueInfoProto(name=y) for y in results])
    feeds = {}
    for name, x in zip(names, case.inputs, strict=True):
        if isinstance(x, Random):
            draw = random.uniform if np.dtype(x.dtype).kind == "f" else random.integers
            array = np.asarray(draw(x.low, x.high, x.shape), x.dtype)
            x = array if x.constant else Fed(array)
        if isinstance(x, Fed):
            graph.input.append(helper.make_value_info(name, type_of(x.value)))
            feeds[name] = x.value
        elif name:
            graph.initializer.append(numpy_helper.from_array(np.asarray(x), name))
    versions = {
        "": case.opset,
        "ai.onnx.ml": 5 if operator == "TreeEnsemble" else 3,
        "com.microsoft": 1,
    }
    opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString(), feeds


def agree(ours: Any, theirs: Any) -> bool:
    """Narrow results may be one step apart, since engines round at different points."""
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    if isinstance(ours, dict):
        return bool(ours == theirs)
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if ours.dtype == object:
        return np.array_equal(ours, theirs)
    if ours.dtype.kind == "f":
        slack = max(TOLERANCE, np.finfo(ours.dtype).eps) * np.abs(theirs).max()
    else:
        slack = int(ours.dtype == np.uint8)
    return bool(np.abs(ours.astype(float) - theirs).max() <= slack)


def best_seconds(run: Callable[[], Any]) -> float:
    """The shortest run of one round."""
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < ROUND_SECONDS:
        run()
        marks.append(time.perf_counter())
    return float(np.diff(marks).min())


def measure(case: Case, threads: int) -> Timing:
    source, feeds = model_of(case)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Its idle threads would otherwise spin through our rounds.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    model = graphkiln.load(source, threads=threads)
    runs = (lambda: list(model.run(feeds).values()), lambda: session.run(None, feeds))
    same = agree(*(run() for run in runs)) or not case.compared
    ours, theirs = np.min([[best_seconds(run) for run in runs] for _ in range(ROUNDS)], axis=0)
    return Timing(title_of(case), ours, theirs, same)


def summary(timings: Sequence[Timing]) -> str:
    """In Markdown."""
    slow = sorted((t for t in timings if t.ratio > LIMIT), key=lambda t: -t.ratio)
    mean = statistics.geometric_mean(t.ratio for t in timings)
    text = (
        f"Over {len(timings)} cases, the geometric mean of Graphkiln's time over ONNX Runtime's is "
        f"{mean:.2f}.\nThe ratio is above {LIMIT} in {len(slow) or 'none'} of them."
    )
    header = ["Case", "Graphkiln, µs", "ONNX Runtime, µs", "Ratio"]
    return f"{text}\n\n{publishing.table(header, [t.cells() for t in slow])}" if slow else text


def publish(timings: Sequence[Timing], threads: int) -> None:
    page = publishing.DOCS / "performance.md"
    machine = publishing.hardware(threads).partition(" and OpenVINO")[0]
    text = f"{machine}.\n\n{summary(timings)}"
    page.write_text(PUBLISHED.sub(lambda m: f"{m[1]}{text}\n{m[2]}", page.read_text()))


def print_row(title: str, *figures: str) -> None:
    print(f"{title:60}", *(f"{figure:>13}" for figure in figures), flush=True)


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="nox -s bench -- operators", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OPERATOR", help="all, by default")
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    parser.add_argument("--publish", action="store_true", help="rewrite the summary in docs/")
    arguments = parser.parse_intermixed_args(words)
    if arguments.publish and arguments.names:
        parser.error("--publish takes the whole sweep")
    covered = {case.operator for case in CASES}
    if unknown := set(arguments.names) - covered:
        parser.error(f"there is no case of {', '.join(sorted(unknown))}")
    cases = [case for case in CASES if case.operator in (arguments.names or covered)]
    timings = []
    print_row("Case", "Ours, µs", "ONNX Runtime", "Ratio")
    for case in cases:
        timings.append(measure(case, arguments.threads))
        print_row(*timings[-1].cells())
    wrong = [timing.title for timing in timings if not timing.agrees]
    missing = sorted(shared_operators() - covered)
    print("\nShared operators with no case:", ", ".join(missing) or "none")
    print("Results that differ:", "; ".join(wrong) or "none")
    print(f"\n{summary(timings)}")
    if arguments.publish and not wrong:
        publish(timings, arguments.threads)
    return int(bool(wrong))
