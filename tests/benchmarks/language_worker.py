"""A worker that reads tokens with one engine, which keeps its own key/value cache.

Each engine has `reset`, which empties the cache, and `read`, which takes more tokens after those it
has seen and returns the last one's logits.
"""

import functools
import json
import logging
import statistics
import sys
import time
from pathlib import Path

import numpy as np

# Not from the package, which may be another build's.
sys.path.append(str(Path(__file__).parents[2] / "src" / "graphkiln" / "benchmark"))

from worker import serve


class Graphkiln:
    """The reader that `graphkiln generate` uses."""

    def __init__(self, folder, threads, _capacity):
        from graphkiln.generation.decoder import Decoder

        decoder = Decoder(folder / "model.onnx", threads=threads)
        self.reset, self.read = decoder.reset, decoder.read


class OnnxRuntimeGenAI:
    def __init__(self, folder, threads, capacity):
        import onnxruntime_genai as genai

        config, options = genai.Config(str(folder)), {"intra_op_num_threads": threads}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self.model = genai.Model(config)
        settings = genai.GeneratorParams(self.model)
        settings.set_search_options(max_length=capacity, chunk_size=512)
        self.generator = genai.Generator(self.model, settings)

    def reset(self):
        self.generator.rewind_to(0)

    def read(self, ids):
        self.generator.append_tokens(ids.astype(np.int32))
        return self.generator.get_logits()[0, -1]


class LlamaCpp:
    """Through the C interface, which has llama.cpp's own defaults and needs no tokenizer."""

    def __init__(self, folder, threads, capacity, flash_attention):
        import llama_cpp as llama

        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama.llama_backend_init()
        path = bytes(folder / "model.gguf")
        model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = capacity
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = (
            llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if flash_attention
            else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self.llama, self.context = llama, llama.llama_init_from_model(model, settings)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def reset(self):
        self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), False)

    def read(self, ids):
        llama, tokens = self.llama, np.ctypeslib.as_ctypes(ids.astype(np.int32))
        if status := llama.llama_decode(self.context, llama.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = llama.llama_get_logits_ith(self.context, -1)
        return np.ctypeslib.as_array(logits, (self.vocabulary,))


# Each engine's settings. Flash attention speeds up llama.cpp's prompts, and can slow its decoding.
ENGINES = {
    "graphkiln": {"": Graphkiln},
    "onnxruntime-genai": {"": OnnxRuntimeGenAI},
    "llama.cpp": {
        "with flash attention": functools.partial(LlamaCpp, flash_attention=True),
        "without flash attention": functools.partial(LlamaCpp, flash_attention=False),
    },
}


class Server:
    def start(self, engine, setting, folder, threads, ids):
        self.engine, self.ids = ENGINES[engine][setting](folder, threads, len(ids)), ids

    def _read(self, count):
        began = time.perf_counter()
        logits = self.engine.read(self.ids[self.seen : self.seen + count])
        seconds = time.perf_counter() - began
        self.seen += count
        return seconds, logits.copy()

    def prompt(self, length):
        """Starts over. Returns the prompt's time, and its last logits."""
        self.engine.reset()
        self.seen = 0
        return self._read(length)

    def tokens(self, count):
        """Returns a token's median time, and the logits of the first, which only warms up."""
        (_, logits), *rest = (self._read(1) for _ in range(count))
        return statistics.median(seconds for seconds, _ in rest), logits


if __name__ == "__main__":
    serve(Server())
