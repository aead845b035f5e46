"""How loading and binding scale: `python tests/benchmarks/scaling.py`."""

import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper
from suite import obtain

import graphkiln


def residual_blocks(nodes):
    """A serialized model in which each block of four nodes reads the one before."""
    steps = []
    for i in range(nodes // 4):
        steps += [
            helper.make_node("MatMul", [f"x{i}", "w"], [f"a{i}"]),
            helper.make_node("Relu", [f"a{i}"], [f"b{i}"]),
            helper.make_node("Add", [f"b{i}", f"x{i}"], [f"c{i}"]),
            helper.make_node("Softmax", [f"c{i}"], [f"x{i + 1}"]),
        ]
    ends = [
        [helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["n", 8])]
        for i in (0, nodes // 4)
    ]
    weights = helper.make_tensor("w", TensorProto.FLOAT, [8, 8], np.eye(8).ravel())
    return helper.make_model(helper.make_graph(steps, "g", *ends, [weights])).SerializeToString()


def timed_load(source):
    began = time.perf_counter()
    model = graphkiln.load(source)
    seconds = time.perf_counter() - began
    del model
    return seconds


def load_seconds(*sizes):
    """The median time of each size. They take turns, and each load has a new process."""
    sources = [residual_blocks(nodes) for nodes in sizes]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        times = list(processes.map(timed_load, sources * 5))
    return [statistics.median(times[i :: len(sizes)]) for i in range(len(sizes))]


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def decode(tokens=200):
    """The median seconds that a token of smollm2 takes in a session, and those spent binding."""
    path, inputs = obtain("smollm2")
    model, feeds = graphkiln.load(path, threads=2), dict(np.load(inputs))
    present = [name for name in model.outputs if name.startswith("present")]
    session = model.session({name: name.replace("present", "past") for name in present})
    session.run(feeds)
    whole, binding = [], []
    for position in feeds["position_ids"].item() + 1 + np.arange(tokens):
        step = {
            "input_ids": feeds["input_ids"],
            "attention_mask": np.ones((1, position + 1), np.int64),
            "position_ids": np.array([[position]]),
        }
        began = time.perf_counter()
        binding.append(session._core.binding_seconds(model._executable.ordered(step)))
        whole.append(time.perf_counter() - began)
    return statistics.median(whole), statistics.median(binding)


def footprints():
    """Resident memory after each 500 of 2,000 runs of minilm, at random lengths."""
    model, random = graphkiln.load(obtain("minilm")[0], threads=2), np.random.default_rng(0)
    for _ in range(4):
        for length in random.integers(1, 65, 500):
            model.run(dict.fromkeys(model.inputs, np.ones((1, length), np.int64)))
        yield f"{resident_megabytes():.1f}"


def main():
    print("Resident MB over 2,000 runs with changing shapes:", ", ".join(footprints()))
    token, binding = decode()
    print(f"Binding: {binding * 1e3:.2f} of a token's {token * 1e3:.1f} ms, {binding / token:.1%}")
    small, large = load_seconds(10_000, 100_000)
    print(f"Loading 100,000 nodes: {large:.2f} s, {large / small:.1f} times as long as 10,000")


if __name__ == "__main__":
    main()
