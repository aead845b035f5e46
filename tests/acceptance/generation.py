"""Checks that the text generation example picks the same 64 tokens as PyTorch."""

import runpy
import sys
from itertools import islice
from pathlib import Path

import torch
import transformers
from suite import obtain

import graphkiln

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "generate_text.py"
COUNT = 64


def main():
    example = runpy.run_path(str(EXAMPLE))
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["REPOSITORY"])
    prompt = tokenizer.encode(example["CHAT"].format("How is a teapot made?"))
    actual = list(islice(example["generate"](graphkiln.load(obtain("smollm2")[0]), prompt), COUNT))

    peer = transformers.AutoModelForCausalLM.from_pretrained(
        example["REPOSITORY"], dtype=torch.float32
    )
    peer.generation_config.eos_token_id = None
    ids = torch.tensor([prompt])
    # Without a mask it would take the prompt's end-of-turn token for padding.
    generated = peer.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=COUNT
    )
    expected = generated[0, len(prompt) :].tolist()
    equal = sum(a == e for a, e in zip(actual, expected, strict=True))
    print(f"{tokenizer.decode(actual)}\n{equal} of {COUNT} greedy tokens equal PyTorch's")
    return 0 if equal == COUNT else 1


if __name__ == "__main__":
    sys.exit(main())
