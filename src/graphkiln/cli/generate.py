"""`graphkiln generate`: streams a language model's answer, or chats with it."""

import argparse
import contextlib
import io
import re
import sys
from collections.abc import Callable, Iterator

from graphkiln._base.files import is_address
from graphkiln._base.names import printable
from graphkiln.cli import loading
from graphkiln.cli.terminal import note, progress
from graphkiln.errors import InputError
from graphkiln.generation import Answer, Chat, Statistics
from graphkiln.generation.sampling import check_settings

# What a terminal would obey. Other unprintable characters, such as joiners, belong to the text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ENDINGS = {"length": " It reached --max-tokens.", "context": " The model's context is full."}
_SETTINGS = {
    "max_tokens": (int, "N", "the most in an answer (default: until the context is full)"),
    "temperature": (float, "T", "0 is greedy (default: as the model's files say, or 0)"),
    "top_k": (int, "K", "sample among the K likeliest tokens; 0 for all"),
    "top_p": (float, "P", "sample among the likeliest tokens that add up to P"),
    "seed": (int, "N", "makes sampling repeatable"),
}


def _setting(name: str, kind: type) -> Callable[[str], object]:
    def parse(text: str) -> object:
        value: object = text
        with contextlib.suppress(ValueError):
            value = kind(text)
        try:
            check_settings(**{name: value})
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error).removeprefix(f"{name} ")) from None
        return value

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser, "a folder, a model in one, or hf://owner/repo[@revision][/path]")
    # With nargs="?", it could not follow an option.
    question = parser.add_argument(
        "question", metavar="[question]", help="- reads it from stdin; without one, chat"
    )
    question.required = False
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    for name, (kind, metavar, summary) in _SETTINGS.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=_setting(name, kind), metavar=metavar, help=summary)


def _summary(s: Statistics) -> str:
    cached = f" ({s.cached_tokens:,} cached)" if s.cached_tokens else ""
    rate = f", {s.tokens_per_second:,.1f} tokens/s" if s.tokens_per_second else ""
    return (
        f"Prompt: {s.prompt_tokens:,} tokens{cached}, {s.prompt_tokens_per_second:,.1f} tokens/s. "
        f"Answer: {s.answer_tokens:,} tokens{rate}.{_ENDINGS.get(s.finish_reason or '', '')}"
    )


def _stream(answer: Answer) -> None:
    try:
        for piece in answer:
            text = _CONTROLS.sub(lambda found: printable(found[0]), piece.replace("\r", ""))
            print(text, end="", flush=True)
    finally:
        print(flush=True)
    note(_summary(answer.statistics))


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)
    note("Ctrl-C stops an answer, /clear starts over, and Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError):
        while True:
            if sys.stdout.isatty():
                yield input("> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
    note("")


def _converse(chat: Chat) -> None:
    """A person can go on after an error or Ctrl-C. A script's later lines would make no sense."""
    is_typed = sys.stdin.isatty()
    for line in map(str.strip, _typed_lines() if is_typed else sys.stdin):
        try:
            if line == "/clear":
                chat.reset()
            elif line:
                _stream(chat.ask(line))
        except (InputError, KeyboardInterrupt) as error:
            if not is_typed:
                raise
            note(f"InputError: {error}" if isinstance(error, InputError) else "Stopped.")


def main(arguments: argparse.Namespace) -> int:
    question: str | None = arguments.question
    if question in (None, "-"):
        if sys.stdin is None:
            raise InputError("there is no question, and stdin is closed")
        if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if question == "-":
        question = sys.stdin.read().removesuffix("\n")
    settings = {name: getattr(arguments, name) for name in ("system", *_SETTINGS)}
    # A download draws its own progress bar.
    is_remote = is_address(arguments.model)
    with contextlib.nullcontext() if is_remote else progress(f"Loading {arguments.model}"):
        chat = Chat(arguments.model, **settings, **loading.options(arguments))
    loading.note_fallbacks(chat.model)
    if not chat.has_template:
        note("The model has no chat template, so it continues the text as it is given.")
    if question is None:
        _converse(chat)
    else:
        _stream(chat.ask(question))
    return 0
