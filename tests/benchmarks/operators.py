"""Times single operators against ONNX Runtime's: `nox -s bench -- operators [OPERATOR...]`."""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi._pybind_state import get_all_opkernel_def
from operator_cases import CASES, Case, Random

import graphkiln
from graphkiln import _core

LIMIT = 1.5
ROUNDS, ROUND_SECONDS = 4, 0.01
TOLERANCE = 2e-4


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


def model_of(case: Case) -> tuple[bytes, dict[str, np.ndarray]]:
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
            array = draw(x.low, x.high, x.shape).astype(x.dtype)
            if x.constant:
                graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                code = helper.np_dtype_to_tensor_dtype(array.dtype)
                graph.input.append(helper.make_tensor_value_info(name, code, x.shape))
                feeds[name] = array
        elif name:
            graph.initializer.append(numpy_helper.from_array(np.asarray(x), name))
    versions = {"": case.opset, "ai.onnx.ml": 3, "com.microsoft": 1}
    opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString(), feeds


def agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Narrow results may be one step apart, since engines round at different points."""
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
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


def measure(case: Case, threads: int) -> tuple[float, float, bool]:
    """Our seconds, ONNX Runtime's, and whether the results agree."""
    source, feeds = model_of(case)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Its idle threads would otherwise spin through our rounds.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    model = graphkiln.load(source, threads=threads)
    runs = (lambda: list(model.run(feeds).values()), lambda: session.run(None, feeds))
    same = all(map(agree, *(run() for run in runs))) or not case.compared
    ours, theirs = np.min([[best_seconds(run) for run in runs] for _ in range(ROUNDS)], axis=0)
    return ours, theirs, same


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="nox -s bench -- operators", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OPERATOR", help="all, by default")
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    arguments = parser.parse_intermixed_args(words)
    covered = {case.operator for case in CASES}
    if unknown := set(arguments.names) - covered:
        parser.error(f"there is no case of {', '.join(sorted(unknown))}")
    cases = [case for case in CASES if case.operator in (arguments.names or covered)]
    slow, wrong = [], []
    print(f"{'Case':56}{'Ours, µs':>10}{'ONNX Runtime':>14}{'Ratio':>8}")
    for case in cases:
        ours, theirs, same = measure(case, arguments.threads)
        line = f"{title_of(case):56}{ours * 1e6:10.0f}{theirs * 1e6:14.0f}{ours / theirs:8.2f}"
        print(line, flush=True)
        if ours > LIMIT * theirs:
            slow.append((ours / theirs, line))
        if not same:
            wrong.append(title_of(case))
    print("\nShared operators with no case:", ", ".join(sorted(shared_operators() - covered)))
    print("\nResults that differ:", "; ".join(wrong) or "none")
    print(f"\n{len(slow)} of {len(cases)} cases take over {LIMIT} times ONNX Runtime's time:")
    print(*(line for _, line in sorted(slow, reverse=True)), sep="\n")
    return int(bool(wrong))
