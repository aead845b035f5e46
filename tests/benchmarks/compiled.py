"""`torch.compile(backend="graphkiln")` against eager PyTorch, timed in alternating rounds."""

import argparse
import functools
import statistics
import sys
import time

import samples
import torch
import transformers

from graphkiln.benchmark import accuracy
from graphkiln.benchmark.ratios import median_ratio

BERT, RESNET = "google-bert/bert-base-uncased", "microsoft/resnet-50"
# Long enough for the other side's idle workers to stop spinning.
PAUSE_SECONDS = 0.03


def bert():
    ids = torch.from_numpy(samples.tokens(BERT, 128))
    return transformers.AutoModel.from_pretrained(BERT), (ids, torch.ones_like(ids))


def resnet50():
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    return model, (torch.from_numpy(samples.scene(224)),)


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def turn(call):
    time.sleep(PAUSE_SECONDS)
    return min(seconds(call) for _ in range(2))


@torch.inference_mode()
def compare(name, model, inputs, arguments):
    options = {"precision": arguments.precision}
    fast = torch.compile(model, backend="graphkiln", fullgraph=True, options=options)
    ours, eager = (functools.partial(each, *inputs) for each in (fast, model))
    first = seconds(ours)
    error = accuracy.error(ours()[0].numpy(), eager()[0].numpy())
    times = {ours: [], eager: []}
    for number in range(arguments.rounds):
        for call in (ours, eager) if number % 2 else (eager, ours):
            times[call].append(turn(call))
    medians = " | ".join(f"{1000 * statistics.median(times[c]):.1f} ms" for c in (eager, ours))
    speedup = median_ratio(times[eager], times[ours])
    print(f"| {name} | {medians} | {speedup} | {error:.0e} | {first:.0f} s |", flush=True)
    return error <= accuracy.tolerance_for(arguments.precision)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--precision")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"PyTorch {torch.__version__}, {arguments.threads} threads\n")
    print("| Model | Eager | Graphkiln | Speedup | Error | First call |\n" + "|---" * 6 + "|")
    cases = {"BERT-base, 128 tokens": bert, "ResNet-50, 224×224": resnet50}
    agreed = [compare(name, *make(), arguments) for name, make in cases.items()]
    return not all(agreed)


if __name__ == "__main__":
    sys.exit(main())
