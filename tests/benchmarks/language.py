"""A language model as it is published: prompts and single tokens, beside engines made for them."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import math
import subprocess
import sys

import language_worker
import numpy as np
import samples
from huggingface_hub.constants import HF_HUB_CACHE
from suite import SMOLLM2, Entry, make, obtain

from graphkiln.benchmark.harness import check, recording_failure
from graphkiln.benchmark.process import Process
from graphkiln.benchmark.results import Comparison, Result
from graphkiln.benchmark.worker import ENGINES
from graphkiln.cli.terminal import note

# Each peer's module.
PEERS = {"onnxruntime-genai": "onnxruntime_genai", "llama.cpp": "llama_cpp"}
PROMPTS, ROUNDS = (256, 2048), 6
# After each prompt, the engines take this many turns of this many tokens.
TURNS, TOKENS = 8, 4


def build(precision, path):
    places = ("-m", SMOLLM2, "-c", HF_HUB_CACHE, "-o", path.parent)
    options = ("--extra_options", "hf_token=false")
    builder = (sys.executable, "-m", "onnxruntime_genai.models.builder")
    command = [*builder, *places, "-p", precision, "-e", "cpu", *options]
    subprocess.run(command, stdout=sys.stderr, check=True)


def empty_cache(folder):
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    layers = range(decoder["num_hidden_layers"])
    return {f"past_key_values.{n}.{kind}": empty for n in layers for kind in ("key", "value")}


def text_and_logits(model):
    """Tokens, and the logits after each prompt and after the token that follows it."""
    ids = np.resize(samples.tokens(SMOLLM2, 257), max(PROMPTS) + TURNS * TOKENS + 1)
    run, _ = ENGINES["onnxruntime"](str(model), threads=0, optimize=False)
    read = ids[None, : max(PROMPTS) + 1]
    feeds = {"input_ids": read, "attention_mask": np.ones_like(read)}
    logits = run(feeds | empty_cache(model.parent))[0][0]
    return {"ids": ids} | {str(length): logits[length - 1 : length + 1] for length in PROMPTS}


def write_gguf(kind, path):
    """The same weights for llama.cpp, in the types that its own tools would give them."""
    import gguf
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weights, stored = parameter.detach().numpy(), kind
        if "q_proj" in name or "k_proj" in name:  # It rotates neighbours, not a head's two halves.
            halves = weights.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        if weights.ndim == 1:
            stored = "F32"
        elif "embed_tokens" in name and kind == "Q4_0":  # It also makes the logits.
            stored = "Q8_0"
        stored = gguf.GGMLQuantizationType[stored]
        name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(name, gguf.quantize(weights, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


LANGUAGE = {
    "smollm2-int4": Entry(functools.partial(build, "int4"), text_and_logits, 0.97),
    "smollm2-fp32": Entry(functools.partial(build, "fp32"), text_and_logits),
}
# llama.cpp's type for each, and the least cosine, since it rounds the weights in its own way.
GGUF = {"smollm2-int4": ("Q4_0", 0.95), "smollm2-fp32": ("F16", 0.9999)}


def missing_peers():
    return [peer for peer, module in PEERS.items() if not importlib.util.find_spec(module)]


def fastest_settings(title, results, settings):
    """One result for each engine."""
    kept = {}
    for result, setting in zip(results, settings, strict=True):
        if setting and not result.failure:
            note(f"{title}: {result.engine} {setting} takes {result.median() * 1e3:.1f} ms")
        rivals = kept.get(result.engine, result), result
        kept[result.engine] = min(rivals, key=lambda r: math.inf if r.failure else r.median())
    return [*kept.values()]


def compare(name, rivals, method, rounds, show):
    """Yields a title and a comparison for each prompt, and for a token after each."""
    model, inputs = obtain(name, LANGUAGE)
    text, (kind, gguf_cosine) = np.load(inputs), GGUF[name]
    engines, settings, processes = [], [], []
    for engine in "graphkiln", *rivals:
        for setting in language_worker.ENGINES.get(engine, [""]):
            engines.append(Result(engine))
            settings.append(setting)
    methods = {"llama.cpp": dataclasses.replace(method, min_cosine=gguf_cosine)}

    def turn(results, request, count, expected):
        for result, process in zip(results, processes, strict=True):
            if result.failure:
                continue
            with recording_failure(result):
                seconds, logits = process.ask(request, count)
                if not result.samples:
                    check(result, [logits], [expected], methods.get(result.engine, method))
                result.samples["seconds"].append(seconds)

    with contextlib.ExitStack() as stack:
        for result, setting in zip(engines, settings, strict=True):
            if result.engine in missing_peers():
                result.failure = "it is not installed"
                processes.append(None)
                continue
            if result.engine == "llama.cpp":
                make(model.with_suffix(".gguf"), functools.partial(write_gguf, kind))
            process = stack.enter_context(Process(result.engine, language_worker.__file__))
            processes.append(process)
            with recording_failure(result):
                given = model.parent, method.threads, text["ids"]
                process.ask("start", process.engine, setting, *given)
        for length in PROMPTS:
            prompts, tokens = (
                [Result(result.engine, failure=result.failure) for result in engines]
                for _ in range(2)
            )
            after_prompt, after_token = text[str(length)]
            for number in range(rounds or ROUNDS):
                show(f"Round {number + 1} of {length} tokens")
                turn(prompts, "prompt", length, after_prompt)
                for prompt, token in zip(prompts, tokens, strict=True):
                    token.failure = token.failure or prompt.failure
                for _ in range(TURNS):
                    turn(tokens, "tokens", TOKENS, after_token)
            for measure, results in ("prompt of", prompts), ("token after", tokens):
                title, reference = (
                    f"{name}, {measure} {length}",
                    "onnxruntime with its optimizer off",
                )
                best = fastest_settings(title, results, settings)
                yield title, Comparison(method.threads, reference, best)
