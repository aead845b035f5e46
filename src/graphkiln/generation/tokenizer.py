"""Text to tokens, and a stream of tokens back to text."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from graphkiln._base.imports import module
from graphkiln._base.names import quoted
from graphkiln.errors import InputError, ModelError
from graphkiln.generation.configs import read_text


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self._path, text, library = path, read_text(path), module("tokenizers")
        with self._blaming_file():
            self._core = library.Tokenizer.from_str(text)
        # A file keeps the settings of its last use.
        self._core.no_truncation()
        self._core.no_padding()

    @contextlib.contextmanager
    def _blaming_file(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # The library's panics are not Exceptions.
            raise ModelError(f"cannot use the tokenizer {quoted(self._path)}: {error}") from None

    def id_of(self, token: str) -> int | None:
        with self._blaming_file():
            found: int | None = self._core.token_to_id(token)
        return found

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            around = text[max(error.start - 20, 0) : error.end]
            raise InputError(f"the prompt is not valid UTF-8, at {quoted(around)}") from None
        with self._blaming_file():
            return list(self._core.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: list[int]) -> str:
        with self._blaming_file():
            return str(self._core.decode(tokens, skip_special_tokens=True))

    def stream(self, tokens: Iterable[int], before: list[int]) -> Iterator[str]:
        """The text of tokens that follow `before`, each character as soon as it is whole.

        A token's text depends on its neighbours, so each is decoded behind the last piece. The
        library's own stream fails on some invalid bytes, and keeps back what it holds at the end.
        """
        pending: list[int] = []
        text, start = "", len(self.decode(before))
        for token in tokens:
            pending.append(token)
            text = self.decode(before + pending)[start:]
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                before, pending = pending, []
                text, start = "", len(self.decode(before))
        if text:
            yield text
