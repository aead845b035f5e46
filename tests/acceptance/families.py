"""Checks small seeded language models from onnxruntime-genai's builder against ONNX Runtime.

Usage: `python tests/acceptance/families.py [--folder FOLDER] [FAMILY...]`, or `nox -s agreement`
"""

import argparse
import contextlib
import copy
import io
import itertools
import json
import logging
import os
import re
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import tokenizers
import torch
import transformers
from onnxruntime_genai.models import builder

import graphkiln

VOCABULARY, WINDOW, PROMPT, STEPS = 320, 16, 21, 16
TOLERANCE, NOISE_FACTOR = 2e-5, 1.25
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": 256,
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GATED_DELTA = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
# Its rotary tables change during the steps.
LONG_ROPE = {
    "original_max_position_embeddings": 32,
    "partial_rotary_factor": 0.5,
    "rope_parameters": {
        "rope_type": "longrope",
        "type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0] * 8,
        "long_factor": [3.0] * 8,
    },
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# The class in transformers, and what its configuration adds to the above.
FAMILIES = {
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 64, "tie_word_embeddings": True}),
    "gemma3": (
        "Gemma3ForCausalLM",
        SLIDING | {"head_dim": 64, "num_key_value_heads": 1, "query_pre_attn_scalar": 64},
    ),
    "phi2": ("PhiForCausalLM", {"num_key_value_heads": 4}),
    "phi3": ("Phi3ForCausalLM", {"original_max_position_embeddings": 512}),
    "phi4": ("Phi3ForCausalLM", LONG_ROPE),
    "gpt-oss": (
        "GptOssForCausalLM",
        SLIDING | {"head_dim": 32, "num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", GATED_DELTA),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        GATED_DELTA | EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    "lfm2-moe": (
        "Lfm2MoeForCausalLM",
        EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    ),
}
# The builder quantizes these experts only from the published checkpoint's format.
UNBUILDABLE = {("gpt-oss", "int4")}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}


def write_checkpoint(family, folder):
    name, options = FAMILIES[family]
    architecture = getattr(transformers, name)
    options = COMMON | options
    if name.endswith("ConditionalGeneration"):
        options = {"text_config": options, "vision_config": VISION}
    torch.manual_seed(0)
    model = architecture(architecture.config_class(**options))
    # As initialized, biases are zero and every layer adds too little to show a fault.
    with torch.no_grad():
        for weights in model.parameters():
            weights += torch.randn_like(weights) * 0.08
    model.save_pretrained(folder)

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.ByteLevelBPETokenizer({c: i for i, c in enumerate(alphabet)}, [])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.to_str()),
        eos_token="<end>",
        chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}",
    ).save_pretrained(folder)


def build(family, precision, folder):
    chatter = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as source,
        contextlib.redirect_stdout(chatter),
        contextlib.redirect_stderr(chatter),
    ):
        write_checkpoint(family, source)
        places = (None, source, str(folder), precision, "cpu", source)
        options = builder.parse_extra_options(*places, ["hf_token=false", "exclude_embeds=false"])
        if family == "gemma3":
            # The builder reads these where transformers had them before its version 5.
            config = options["hf_details"]["hf_config"]
            config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
            config.rope_parameters = config.rope_parameters["full_attention"]
        builder.create_model(*places, **options)


def logits(step, model):
    """Those at every position, from calls of `step` with the prompt and with each later token."""
    ids, results = np.random.default_rng(0).integers(0, 256, (1, PROMPT + STEPS)), []
    for start, end in itertools.pairwise([0, *range(PROMPT, PROMPT + STEPS + 1)]):
        feeds = {"input_ids": ids[:, start:end], "attention_mask": np.ones((1, end), np.int64)}
        if any(x.name == "position_ids" for x in model.graph.input):
            feeds["position_ids"] = np.tile(np.arange(start, end), (3, 1, 1))
        results.append(step(feeds)["logits"][0])
    return np.concatenate(results)


def carrying(run, state):
    """A function from a turn's feeds to its results, which feeds each present back as a past."""

    def step(feeds):
        results = run(feeds | state)
        state.update({name: results[re.sub(r"^past\w*", "present", name)] for name in state})
        return results

    state = dict(state)
    return step


def peer_logits(model, head_size):
    """ONNX Runtime's logits at every position, and the state that it starts from."""
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    # The cache of a sliding layer has a fixed size.
    sizes = {
        "batch_size": 1,
        "past_sequence_length": 0,
        "past_sliding_length": WINDOW,
        "kv_cache_dim": head_size,
    }
    empty = {
        x.name: np.zeros([sizes.get(size, size) for size in x.shape], np.float32)
        for x in peer.get_inputs()
        if x.name.startswith("past")
    }
    names = [x.name for x in peer.get_outputs()]
    step = carrying(lambda feeds: dict(zip(names, peer.run(None, feeds), strict=True)), empty)
    return logits(step, model), empty


def our_logits(model, empty):
    tuned, plain = (graphkiln.load(model, optimize=optimize) for optimize in (True, False))
    steps = {
        "unoptimized": carrying(plain.run, empty),
        "run": carrying(tuned.run, empty),
        "session": tuned.session().run,
    }
    return {way: logits(step, model) for way, step in steps.items()}


def in_float32(model):
    """The same model, without its leave to round the rows of quantized products to 8 bits."""
    exact = copy.deepcopy(model)
    for attribute in (a for node in exact.graph.node for a in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    return exact


def comparisons(folder):
    """Each way of running, its error as a share of the largest logit, and the most that may be."""
    model = onnx.load(folder / "model.onnx")
    size = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["head_size"]
    exact = in_float32(model)
    expected, empty = peer_logits(exact, size)

    def errors(actual):
        return np.abs(actual - expected).max(1) / np.abs(expected).max()

    for way, actual in our_logits(exact, empty).items():
        yield way, errors(actual).max(), TOLERANCE
    if exact != model:
        # Engines round differently, and now and then that gives a token other experts.
        noise = np.median(errors(peer_logits(model, size)[0]))
        for way, actual in our_logits(model, empty).items():
            yield f"{way}, rounding", np.median(errors(actual)), NOISE_FACTOR * noise + TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--folder", type=Path, help="keep the models here, and reuse them")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    failures = 0
    with tempfile.TemporaryDirectory() as temporary:
        for case in itertools.product(arguments.families or FAMILIES, ("fp32", "int4")):
            if case in UNBUILDABLE:
                continue
            folder = Path(arguments.folder or temporary, "-".join(case))
            if not (folder / "genai_config.json").exists():
                build(*case, folder)
            for way, error, most in comparisons(folder):
                verdict = "<=" if error <= most else "EXCEEDS"
                failures += verdict != "<="
                print(f"{folder.name:17} {way:22} {error:.1e} {verdict} {most:.1e}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
