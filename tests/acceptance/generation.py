"""Chats with SmolLM2-135M-Instruct as the builder and Optimum publish it, and checks it by PyTorch.

A float32 file must pick PyTorch's greedy tokens. The others round their weights, so nearly all
their tokens must be among PyTorch's likeliest after the same text.
"""

import argparse
import sys

import tokenizers
import torch
import transformers
from language import LANGUAGE
from suite import CACHE, SMOLLM2, obtain

import graphkiln
from graphkiln.generation.sources import locate

QUESTIONS, COUNT = ("How is a teapot made?", "And how is it glazed?"), 64
LIKELIEST, LEAST_SHARE = 5, 0.9
OPTIMUM = ("model", "model_fp16", "model_int8", "model_q4", "model_q4f16")
OWN_EXPORT = CACHE / "smollm2-optimum"


def ranks(peer, tokenizer, source):
    """For each turn, the answer and where each of its tokens stands in PyTorch's order."""
    chat = graphkiln.Chat(source, max_tokens=COUNT, temperature=0)
    # Not the hub's: transformers 5 saves one that splits the text around digits in another way.
    encoder = tokenizers.Tokenizer.from_file(str(locate(source).companions["tokenizer.json"]))
    for question in QUESTIONS:
        answer = chat.ask(question)
        text = "".join(answer)
        prompt = tokenizer.apply_chat_template(
            chat.messages[:-1], add_generation_prompt=True, tokenize=False
        )
        with torch.no_grad():
            ids = torch.tensor([encoder.encode(prompt).ids + answer.tokens[:-1]])
            logits = peer(ids).logits[0, -len(answer.tokens) :]
        chosen = logits.gather(1, torch.tensor(answer.tokens)[:, None])
        yield text, (logits > chosen).sum(1)


def passes(peer, tokenizer, name, source, is_float32):
    try:
        (text, first), (_, second) = ranks(peer, tokenizer, source)
    except graphkiln.Error as error:
        print(f"{name}: {type(error).__name__}: {error}")
        return False
    both = torch.cat([first, second])
    share = (both < LIKELIEST).float().mean()
    print(
        f"{name}: {(first == 0).sum()} of {len(first)} greedy tokens equal PyTorch's, then "
        f"{(second == 0).sum()} of {len(second)}; {share:.0%} are among its likeliest {LIKELIEST}"
    )
    print(f"  {text[:90]!r}")
    return (len(first) == COUNT and not both.any()) if is_float32 else bool(share >= LEAST_SHARE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "optimum",
        nargs="?",
        default=OWN_EXPORT if OWN_EXPORT.exists() else f"hf://{SMOLLM2}",
        help=f"what holds onnx/model*.onnx (default: {OWN_EXPORT} if it exists, else the hub)",
    )
    optimum = parser.parse_args().optimum
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    sources = {name: obtain(name, LANGUAGE)[0].parent for name in LANGUAGE}
    sources |= {name: f"{optimum}/onnx/{name}.onnx" for name in OPTIMUM}
    failed = [
        name
        for name, source in sources.items()
        if not passes(peer, tokenizer, name, source, name in ("smollm2-fp32", "model"))
    ]
    print(f"Failed: {', '.join(failed)}" if failed else f"All {len(sources)} files pass")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
