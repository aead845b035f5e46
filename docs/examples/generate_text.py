"""Answers a question with SmolLM2-135M-Instruct, one greedy token at a time.

Export the model once, from a clone (a 270 MB download), then ask:

    pip install torch transformers onnxscript
    python tests/benchmarks/exports.py smollm2 smollm2.onnx
    python docs/examples/generate_text.py smollm2.onnx "How is a teapot made?"
"""

import argparse
from collections.abc import Iterator
from itertools import islice

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import graphkiln

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def generate(model: graphkiln.Model, prompt: list[int]) -> Iterator[int]:
    """Reads the whole prompt in one run, and then needs one run for each new token."""
    present = [name for name in model.outputs if name.startswith("present.")]
    session = model.session(state={name: name.replace("present", "past") for name in present})
    new, seen = prompt, 0
    while True:
        total = seen + len(new)
        feeds = {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(seen, total)[None],
        }
        results = session.run(feeds)
        new, seen = [int(results["logits"][0, -1].argmax())], total
        yield new[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="the exported .onnx file")
    parser.add_argument("question", nargs="?", default="How is a teapot made?")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    arguments = parser.parse_args()

    tokenizer, stream = Tokenizer.from_pretrained(REPOSITORY), DecodeStream()
    prompt = tokenizer.encode(CHAT.format(arguments.question)).ids
    for token in islice(generate(graphkiln.load(arguments.model), prompt), arguments.tokens):
        if token == tokenizer.token_to_id("<|im_end|>"):
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
