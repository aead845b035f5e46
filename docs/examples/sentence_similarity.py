"""Ranks sentences by how close they are in meaning to a query, with MiniLM (a 90 MB download).

Needs the `hub` extra and `pip install "tokenizers<1"`.
Usage: python sentence_similarity.py [QUERY SENTENCE...]
"""

import sys

import numpy as np
from tokenizers import Tokenizer

import graphkiln

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
EXAMPLE = [
    "How hot should I fire my pottery?",
    "The train to Lisbon leaves at nine.",
    "Stoneware matures in the kiln at about 1250 degrees.",
    "Bake the bread in a hot oven for forty minutes.",
]

model = graphkiln.load(f"hf://{REPOSITORY}/onnx/model.onnx")
tokenizer = Tokenizer.from_pretrained(REPOSITORY)
tokenizer.enable_padding()  # To the longest sentence: one loaded model serves any batch and length.


def embed(sentences: list[str]) -> np.ndarray:
    """One unit vector per sentence: the direction of the mean of its tokens' states."""
    encodings = tokenizer.encode_batch(sentences)
    ids = np.array([encoding.ids for encoding in encodings])
    mask = np.array([encoding.attention_mask for encoding in encodings])
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    sums = (model.run(feeds)["last_hidden_state"] * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


query, *candidates = sys.argv[1:] or EXAMPLE
vectors = embed([query, *candidates])
print(query)
for score, sentence in sorted(zip(vectors[1:] @ vectors[0], candidates, strict=True), reverse=True):
    print(f"{score:6.3f}  {sentence}")
