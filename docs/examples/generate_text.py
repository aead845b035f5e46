"""Asks a language model two questions. The second finds the first in the model's cache.

pip install "graphkiln[chat,hub]"
python docs/examples/generate_text.py [FOLDER | FILE | hf://owner/repo[/file]]
"""

import sys

import graphkiln

SOURCE = "hf://HuggingFaceTB/SmolLM2-135M-Instruct/onnx/model_q4.onnx"

chat = graphkiln.Chat(sys.argv[1] if len(sys.argv) > 1 else SOURCE, max_tokens=64)
for question in "How is a teapot made?", "And how is it glazed?":
    answer = chat.ask(question)
    for piece in answer:
        print(piece, end="", flush=True)
    rate, cached = answer.statistics.tokens_per_second, answer.statistics.cached_tokens
    print(f"\n({rate:.0f} tokens/s, {cached} tokens of the prompt cached)")
