"""Tasks on text that comes with Python: finding a docstring's body, and predicting its manual."""

import ast
import platform
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import numpy as np
import tokenizers
from suite import MINILM, SMOLLM2, obtain

from graphkiln import load

PASSAGES, WINDOWS, WINDOW = 300, 6, 384
DESCRIPTION = f"""\
The text comes with Python {platform.python_version()}. MiniLM ranks the bodies of {PASSAGES} \
docstrings of the standard
library for each one's first line. SmolLM2-135M-Instruct predicts {WINDOWS} stretches of {WINDOW} \
tokens of the
language reference."""


def tokenizer_of(repository):
    path = huggingface_hub.hf_hub_download(repository, "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def docstrings():
    """Pairs of a first line and a body, spread evenly over the standard library."""
    pairs = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                summary, _, body = (ast.get_docstring(node) or "").partition("\n\n")
                if "\n" not in summary and len(summary.split()) >= 5 and len(body.split()) >= 20:
                    pairs.setdefault(summary, body)
    return [*pairs.items()][:: max(len(pairs) // PASSAGES, 1)][:PASSAGES]


def ranks(model):
    """The place of each summary's own body among all the bodies."""
    tokenizer = tokenizer_of(MINILM)
    tokenizer.enable_truncation(128)

    def embedded(text):
        ids = np.int64([tokenizer.encode(text).ids])
        feeds = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        mean = model.run(feeds)["last_hidden_state"][0].mean(0)
        return mean / np.linalg.norm(mean)

    summaries, bodies = (
        np.stack([*map(embedded, texts)]) for texts in zip(*docstrings(), strict=True)
    )
    similarity = summaries @ bodies.T
    # Ties and NaN count against it.
    return len(bodies) - (similarity < similarity.diagonal()[:, None]).sum(1)


def perplexity(model):
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = np.int64(tokenizer_of(SMOLLM2).encode(text).ids)
    empty = {
        name: np.zeros((1, spec.shape[1], 0, spec.shape[3]), np.float32)
        for name, spec in model.inputs.items()
        if name.startswith("past.")
    }
    losses, positions = [], np.arange(WINDOW)
    for start in np.linspace(0, len(tokens) - WINDOW - 1, WINDOWS, dtype=int):
        ids, following = tokens[None, start + positions], tokens[start + 1 + positions]
        feeds = {"input_ids": ids, "attention_mask": 0 * ids + 1, "position_ids": positions[None]}
        logits = model.run(feeds | empty, ["logits"])["logits"][0]
        logits -= logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1, np.float64)) - logits[positions, following])
    return np.exp(np.mean(losses))


def scores(**options):
    places = ranks(load(obtain("minilm")[0], **options))
    yield "MiniLM, right passage first", np.mean(places == 1)
    yield "MiniLM, mean reciprocal rank", np.mean(1 / places)
    yield "SmolLM2, perplexity (lower is better)", perplexity(load(obtain("smollm2")[0], **options))
