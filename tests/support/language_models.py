"""Tiny language models, in folders as they are published. A token is a byte, or a special one."""

import json
from pathlib import Path

import numpy as np
import onnx
import tokenizers
from harness import normal, parse

START, END, OTHER_END = 256, 257, 258
SPECIAL = {START: "<s>", END: "</s>", OTHER_END: "<end>"}
VOCABULARY, WIDTH, POSITIONS = 259, 8, 2048
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
# Whole numbers, so that sums are exact in any order.
EMBEDDINGS, PLACES = np.round(9 * normal(VOCABULARY, WIDTH)), np.round(9 * normal(POSITIONS, WIDTH))
HEAD = normal(WIDTH, VOCABULARY)
LETTERS = np.full((VOCABULARY, VOCABULARY), -100, np.float32)
LETTERS[:, ord("a") : ord("z") + 1] = 0


def tokenizer():
    """Byte-level, with each byte's value as its id. It starts a plain text with <s>."""
    kept = [b for b in range(256) if chr(b).isprintable() and b != 32]
    moved = [b for b in range(256) if b not in kept]
    names = {chr(b): b for b in kept} | {chr(256 + i): b for i, b in enumerate(moved)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(names, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens([*SPECIAL.values()])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", START)]
    )
    return made


def logits_after(tokens, places=PLACES):
    """What `model()` computes: letters that depend on every token and position so far."""
    total = (EMBEDDINGS[tokens] * places[: len(tokens)]).sum(0)
    return np.sin(total) @ HEAD + LETTERS[0]


def continuation(tokens, count):
    tokens = [*tokens]
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return bytes(tokens[-count:]).decode()


def saying(*tokens):
    """The `successors` with which a model follows a colon by these tokens, which must differ."""
    table = LETTERS.copy()
    table[[ord(":"), *tokens[:-1]], tokens] = 1000
    return table


def model(
    inputs=("attention_mask", "position_ids"),
    state="cache",
    integer="int64",
    length="n",
    successors=LETTERS,
    switch=None,
):
    """`state` is "cache" for keys that grow, "recurrent" for their sum, or None.

    Beyond `switch` tokens, the table of positions is another, as with LongRoPE.
    """
    declared = {
        "attention_mask": f"{integer}[1, total]",
        "position_ids": f"{integer}[1, {length}]",
        "cache_position": f"{integer}[{length}]",
        "use_cache_branch": "bool[1]",
        "num_logits_to_keep": "int64",
    }
    arguments = [f"{integer}[1, {length}] input_ids", *(f"{declared[n]} {n}" for n in inputs)]
    positions = next((n for n in inputs if "position" in n), "counted")
    past, present = '"past_key_values.0.key"', '"present.0.key"'
    arguments += [f"float[1, 1, {'seen' if state == 'cache' else 1}, {WIDTH}] {past}"] * bool(state)
    body = "table = Identity(places)"
    if switch:
        body = f"""total = Size(attention_mask)  most = Constant<value_int = {switch}>()
            long = Greater(total, most)  table = If(long) <
                then_branch = t () => (float[?, ?] a) {{ a = Neg(places) }},
                else_branch = f () => (float[?, ?] b) {{ b = Identity(places) }}>"""
    body += f"""
        n = Shape<start = 1>(input_ids)  count = Squeeze(n)  counted = Range(zero, count, one)
        e = Gather(embeddings, input_ids)  p = Gather(table, {positions})
        product = Mul(e, p)  key = Unsqueeze(product, second)"""
    if state == "cache":
        body += f" {present} = Concat<axis = 2>({past}, key)  keys = Squeeze({present}, second)"
    elif state == "recurrent":
        body += f""" all = Concat<axis = 2>({past}, key)  {present} = ReduceSum(all, third)
            keys = Squeeze(all, second)"""
    else:
        body += " keys = Identity(product)"
    if "attention_mask" in inputs and state != "recurrent":
        body += " f = Cast<to = 1>(attention_mask)  m = Unsqueeze(f, third)  masked = Mul(keys, m)"
    elif "use_cache_branch" in inputs:  # Without the flag the past counts for nothing.
        body += """ masked = If(use_cache_branch) <
            then_branch = t () => (float[1, ?, ?] a) { a = Identity(keys) },
            else_branch = f () => (float[1, ?, ?] b) { b = Identity(product) }>"""
    else:
        body += " masked = Identity(keys)"
    rows = "num_logits_to_keep" if "num_logits_to_keep" in inputs else "count"
    body += f"""
        back = Neg({rows})  start = Unsqueeze(back, first)  sums = CumSum(masked, one)
        new = Slice(sums, start, end, second)  h = Sin(new)  scores = MatMul(h, head)
        last = Slice(input_ids, start, end, second)  bias = Gather(successors, last)
        logits = Add(scores, bias)"""
    outputs = f"float[1, {length}, {VOCABULARY}] logits" + f", {present}" * bool(state)
    axes = {name: np.array([i]) for i, name in enumerate(["first", "second", "third"])}
    numbers = {"zero": np.array(0), "one": np.array(1), "end": np.array([2**62])}
    weights = {"embeddings": EMBEDDINGS, "places": PLACES, "head": HEAD, "successors": successors}
    text = f"g ({', '.join(arguments)}) => ({outputs}) {{ {body} }}"
    return parse(text, **axes, **numbers, **weights)


def publish(folder, proto=None, name="model.onnx", template=TEMPLATE, **configs):
    """Writes a model's folder. Each keyword is a JSON file's name and contents."""
    folder = Path(folder)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto or model(), folder / name)
    tokenizer().save(str(folder / "tokenizer.json"))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    usual = {"tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>"}}
    for stem, contents in (usual | configs).items():
        (folder / f"{stem}.json").write_text(json.dumps(contents))
    return folder


def prompt_of(*turns):
    """The tokens that `TEMPLATE` gives for a user's and the assistant's alternate turns."""
    said = ([*f"{'ua'[i % 2]}:{text}".encode(), END] for i, text in enumerate(turns))
    return [START, *(token for turn in said for token in turn), *b"a:"]
