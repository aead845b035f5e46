"""A conversation, and its answers as they are written."""

import dataclasses
import importlib.util
import os
import time
from collections.abc import Generator, Iterator
from typing import Any, Literal

from graphkiln._base.names import quoted
from graphkiln.errors import InputError, UnsupportedError
from graphkiln.generation import configs, sources, template
from graphkiln.generation.decoder import Decoder
from graphkiln.generation.sampling import Sampler, check_settings
from graphkiln.generation.tokenizer import Tokenizer


@dataclasses.dataclass
class Statistics:
    """An answer's counts and times so far. The caller's time between pieces is left out."""

    prompt_tokens: int
    cached_tokens: int = 0  # of the prompt, which were not read again
    prompt_seconds: float = 0
    answer_tokens: int = 0  # with the stop token
    answer_seconds: float = 0  # after the first token, which comes with the prompt
    # Whether it ended at a stop token, at `max_tokens`, or with the context full.
    finish_reason: Literal["stop", "length", "context"] | None = None

    @property
    def prompt_tokens_per_second(self) -> float:
        count = self.prompt_tokens - self.cached_tokens
        return count / self.prompt_seconds if self.prompt_seconds else 0

    @property
    def tokens_per_second(self) -> float:
        return (self.answer_tokens - 1) / self.answer_seconds if self.answer_seconds else 0


class Answer(Iterator[str]):
    """An iterator over pieces of text, each computed when it is asked for."""

    def __init__(self, pieces: Iterator[str], tokens: list[int], statistics: Statistics) -> None:
        self._pieces = pieces
        self.tokens = tokens
        self.statistics = statistics

    def __next__(self) -> str:
        return next(self._pieces)


class Chat:
    """A conversation with a language model, which keeps its history and its cache between turns.

    `source` is a folder, a model's file in one, or "hf://owner/repo[@revision][/path]". The
    tokenizer, chat template, stop tokens and sampling defaults come from the files beside it.

    A `temperature` of 0 is greedy; a `top_k` of 0 and a `top_p` of 1 leave no token out. An answer
    ends at a stop token, after `max_tokens`, or when the context is full. Further options are those
    of `graphkiln.load`. One thread at a time may use a chat.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        system: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        check_settings(max_tokens=max_tokens, seed=seed, **given)
        self._opening = [] if system is None else [_message("system", system)]
        if not all(map(importlib.util.find_spec, ("tokenizers", "jinja2"))):
            raise UnsupportedError(
                'generating text needs the "chat" extra; add it with: pip install tokenizers jinja2'
            )
        model, companions = sources.locate(source)
        description = configs.Description(companions)
        self._tokenizer = Tokenizer(companions[configs.TOKENIZER])
        self._template, self._special = description.template(), description.special_tokens()
        self._context = description.context_length()
        stops: set[int | None] = {*description.stop_ids()}
        if "eos_token" in self._special:
            stops.add(self._tokenizer.id_of(self._special["eos_token"]))
        sampler = Sampler(given, description.sampling(), seed)
        decoder = Decoder(model, **options)
        self._writer = _Writer(decoder, sampler, stops, max_tokens, self._context)
        self._current: Generator[str, None, None] | None = None
        self.model, self.has_template = decoder.model, self._template is not None
        self.messages: list[dict[str, Any]] = []
        self.reset()

    def ask(self, question: str) -> Answer:
        """Starts the next answer, and ends the last one where it is.

        The question joins `messages`, and the answer does as far as it is read.
        """
        asked, reply = _message("user", question), _message("assistant", "")
        prompt = self._prompt([*self.messages, asked])
        self._end_answer()
        self.messages += asked, reply
        tokens: list[int] = []
        statistics = Statistics(len(prompt))
        # A base model's text goes on from the prompt, so it may start with a space.
        before = [] if self._template else prompt
        pieces = self._tokenizer.stream(self._writer.write(prompt, tokens, statistics), before)
        self._current = _recorded(pieces, reply)
        return Answer(self._current, tokens, statistics)

    def reset(self) -> None:
        """Forgets all but the system message."""
        self._end_answer()
        self.messages = [dict(message) for message in self._opening]

    def _end_answer(self) -> None:
        if self._current:
            self._current.close()

    def _prompt(self, messages: list[dict[str, Any]]) -> list[int]:
        if self._template:
            text = template.render(self._template, messages, self._special)
        elif not all(map(_is_text_message, messages)):
            raise InputError('each of messages must be a dict with a "role" and a str "content"')
        else:
            text = "".join(
                "\n" * (i > 0 and message["role"] != "assistant") + message["content"]
                for i, message in enumerate(messages)
            )
        # A template writes the special tokens itself.
        prompt = self._tokenizer.encode(text, add_special_tokens=not self._template)
        if not prompt:
            raise InputError(f"the prompt {quoted(text[:40])} has no tokens")
        if self._context and len(prompt) >= self._context:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, which leaves no room for an answer in "
                f"the model's context of {self._context:,}"
            )
        return prompt


@dataclasses.dataclass
class _Writer:
    """The loop over tokens. It has no way back to its chat, so dropping that frees the model."""

    decoder: Decoder
    sampler: Sampler
    stops: set[int | None]
    max_tokens: int | None
    context: int | None

    def write(self, prompt: list[int], tokens: list[int], statistics: Statistics) -> Iterator[int]:
        began = time.perf_counter()
        statistics.cached_tokens = self.decoder.rewind(prompt)
        token = self.sampler(self.decoder.read(prompt[statistics.cached_tokens :]))
        statistics.prompt_seconds = time.perf_counter() - began
        while True:
            tokens.append(token)
            statistics.answer_tokens = len(tokens)
            if token in self.stops:
                statistics.finish_reason = "stop"
                return
            yield token
            if len(tokens) == self.max_tokens or len(prompt) + len(tokens) == self.context:
                statistics.finish_reason = "length" if len(tokens) == self.max_tokens else "context"
                return
            began = time.perf_counter()
            token = self.sampler(self.decoder.read([token]))
            statistics.answer_seconds += time.perf_counter() - began


def _message(role: str, content: object) -> dict[str, Any]:
    if not isinstance(content, str):
        raise InputError(f"a {role} message must be a str, not {type(content).__name__}")
    return {"role": role, "content": content}


def _is_text_message(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and type(message.get("content")) is str


def _recorded(pieces: Iterator[str], message: dict[str, Any]) -> Generator[str, None, None]:
    for piece in pieces:
        message["content"] += piece
        yield piece


def generate(source: str | os.PathLike[str], question: str, **settings: Any) -> Answer:
    """Loads a language model, and answers one question. The settings are those of `Chat`."""
    return Chat(source, **settings).ask(question)
