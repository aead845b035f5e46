"""Checks whole models against unoptimized ONNX Runtime, on several shapes where they are dynamic.

Usage: `nox -s agreement [-- MODEL...]`
"""

import argparse
import sys

import numpy as np
import onnx
import onnxruntime
from further import FURTHER
from suite import CORE, obtain

import graphkiln
from graphkiln.benchmark import accuracy
from graphkiln.benchmark.worker import ENGINES

MODELS = CORE | FURTHER
TOLERANCE = 2e-4


def other_texts(feeds):
    yield {name: ids[:, :1] for name, ids in feeds.items()}
    batch = {
        name: np.concatenate([ids[:, i : i + 13] for i in (0, 3, 7)]) for name, ids in feeds.items()
    }
    if "attention_mask" in batch:
        batch["attention_mask"][1, 8:] = 0
    yield batch


def other_steps(feeds):
    def step(batch, cached, new):
        ids = np.arange(batch * new).reshape(batch, new) * 37 + 500
        return {
            "input_ids": ids,
            "attention_mask": np.ones((batch, cached + new), np.int64),
            "position_ids": np.tile(np.arange(cached, cached + new), (batch, 1)),
        } | {n: x[:, :, :cached].repeat(batch, 0) for n, x in feeds.items() if n.startswith("past")}

    return step(1, 0, 21), step(2, 30, 3)


def other_pages(feeds):
    page = feeds["x"]
    return {"x": page[:, :, :96, :352]}, {"x": np.concatenate(np.split(page[:, :, :160], 2, 3))}


def other_lines(feeds):
    return {"x": feeds["x"][..., :101]}, {"x": np.concatenate(np.split(feeds["x"], 2, 3))}


def other_frames(feeds):
    frame, state = feeds["input"], feeds["state"]
    yield feeds | {"input": frame[:, ::2], "sr": np.array(8000, np.int64)}
    yield feeds | {
        "input": frame * np.float32([[1], [-2], [0.1]]),
        "state": state.repeat(3, 1) + 0.1,
    }


def other_phrases(feeds):
    for length, pace in (9, 1), (31, 1.3):
        ids, scales = feeds["input"][:, :length], np.float32([0, pace, 0])
        yield {"input": ids, "input_lengths": np.int64([length]), "scales": scales}


def other_clips(feeds):
    wave = feeds["input_values"]
    return {"input_values": wave[:, :5001]}, {"input_values": wave[:, :16000].reshape(2, -1)}


OTHER_SHAPES = {
    **dict.fromkeys(["minilm", "minilm-int8", "minilm-fused", "distilgpt2", "t5"], other_texts),
    "smollm2": other_steps,
    "ocr-det": other_pages,
    "ocr-rec": other_lines,
    "silero": other_frames,
    "piper": other_phrases,
    "wav2vec2": other_clips,
}


def inexact_products(path, feeds, optimize):
    """Runs each MatMulInteger alone on the operands that it meets, and counts those that err."""
    model = onnx.load(path)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    products = [node for node in model.graph.node if node.op_type == "MatMulInteger"]
    names = sorted({name for node in products for name in node.input} - set(weights))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = graphkiln.load(model, optimize=False).run(feeds)
    values |= {name: onnx.numpy_helper.to_array(tensor) for name, tensor in weights.items()}
    wrong = 0
    for node in products:
        fed = {name: values[name] for name in node.input if name not in weights}
        inputs = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for name, x in fed.items()
        ]
        constants = [weights[name] for name in node.input if name in weights]
        outputs = [onnx.ValueInfoProto(name=node.output[0])]
        alone = onnx.helper.make_model(
            onnx.helper.make_graph([node], "g", inputs, outputs, constants)
        )
        (actual,) = graphkiln.load(alone, optimize=optimize).run(fed).values()
        a, b, a_zero, b_zero = (values[name].astype(np.float64) for name in node.input)
        wrong += not np.array_equal(actual, (a - a_zero) @ (b - b_zero))
    return wrong, len(products)


def agrees(name, optimize):
    path, inputs = obtain(name, MODELS)
    first = dict(np.load(inputs))
    cases = [first, *OTHER_SHAPES.get(name, lambda _: ())(first)]
    model = graphkiln.load(path, optimize=optimize)
    run_peer, _ = ENGINES["onnxruntime"](str(path), threads=0, optimize=False)
    least_cosine, verdicts = MODELS[name].min_cosine, []

    def report(subject, figure, good):
        verdicts.append(good)
        print(f"{name:13} {subject:20} {figure:15} {'ok' if good else 'WRONG'}", flush=True)

    for feeds in cases:
        actual, expected = list(model.run(feeds).values()), run_peer(feeds)
        shape = str(next(iter(feeds.values())).shape)
        if least_cosine is None:
            error = accuracy.error(actual, expected)
            report(shape, f"error {error:.1e}", error <= TOLERANCE)
        else:
            cosine = accuracy.cosine(actual, expected)
            report(shape, f"cosine {cosine:.4f}", cosine >= least_cosine)
    if least_cosine is not None:
        wrong, count = inexact_products(path, first, optimize)
        report("integer products", f"{count - wrong} of {count} exact", count > 0 and wrong == 0)
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"among {', '.join(MODELS)}")
    parser.add_argument("--no-optimize", action="store_true", help="run the portable kernels")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in MODELS]:
        parser.error(f"there is no model {', '.join(unknown)}")
    onnxruntime.disable_telemetry_events()
    verdicts = [agrees(name, not arguments.no_optimize) for name in arguments.models or MODELS]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
