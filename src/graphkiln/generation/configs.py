"""What the files beside a language model say about it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphkiln._base.names import quoted
from graphkiln.errors import ModelError

TOKENIZER, GENAI = "tokenizer.json", "genai_config.json"
NAMES = (
    TOKENIZER,
    GENAI,
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_SPECIAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read {quoted(path)} as UTF-8 text: {error}") from None


class Config:
    """A JSON file, whose values are checked as they are read. Without a path it is empty."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        try:
            self._root = json.loads(read_text(path)) if path else {}
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{quoted(path)} is not valid JSON: {error}") from None
        if not isinstance(self._root, dict):
            raise ModelError(f"{quoted(path)} does not hold a JSON object")

    def get(self, key: str, *types: type) -> Any:
        """The value at a dotted key, or None."""
        value = self._root
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None and type(value) not in types:
            raise self.invalid(key, value)
        return value

    def invalid(self, key: str, value: object) -> ModelError:
        return ModelError(f"in {quoted(self._path)}, {key} cannot be {value!r:.80}")

    def token_ids(self, key: str) -> list[int]:
        value = self.get(key, int, list)
        ids = [value] if isinstance(value, int) else value or []
        if any(type(item) is not int for item in ids):
            raise self.invalid(key, value)
        return ids


class Description:
    """The files of `NAMES`, read as transformers and onnxruntime-genai read them."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = files
        self._genai = Config(files.get(GENAI))
        self._model = Config(files.get("config.json"))
        self._generation = Config(files.get("generation_config.json"))
        self._tokenizer = Config(files.get("tokenizer_config.json"))

    def context_length(self) -> int | None:
        places = [(self._genai, "model.context_length")] + [
            (self._model, prefix + key)
            for prefix in ("", "text_config.")
            for key in ("max_position_embeddings", "n_positions", "max_seq_len")
        ]
        lengths = (config.get(key, int) or 0 for config, key in places)
        return next((length for length in lengths if length > 0), None)

    def stop_ids(self) -> set[int]:
        """Those of every file, since one often lacks the token that ends a turn."""
        return {
            *self._genai.token_ids("model.eos_token_id"),
            *self._generation.token_ids("eos_token_id"),
            *self._model.token_ids("eos_token_id"),
            *self._model.token_ids("text_config.eos_token_id"),
        }

    def sampling(self) -> dict[str, Any]:
        """`do_sample`, `temperature`, `top_k` and `top_p`, where the files give them."""
        config, prefix = (
            (self._genai, "search.") if GENAI in self._files else (self._generation, "")
        )
        number = (int, float)
        kinds = {"do_sample": (bool,), "temperature": number, "top_k": (int,), "top_p": number}
        values = {key: config.get(prefix + key, *types) for key, types in kinds.items()}
        return {key: value for key, value in values.items() if value is not None}

    def special_tokens(self) -> dict[str, str]:
        """Such as `eos_token`, which templates use."""
        configs = [self._tokenizer]
        if self._tokenizer.get("added_tokens_decoder", dict) is None:  # an older layout
            configs.append(Config(self._files.get("special_tokens_map.json")))
        tokens = {}
        for config in configs:
            for key in (f"{role}_token" for role in _SPECIAL_TOKENS):
                token = config.get(key, str, dict)
                if isinstance(token, dict):
                    token = config.get(f"{key}.content", str)
                if token is not None:
                    tokens[key] = token
        return tokens

    def template(self) -> str | None:
        """None for a base model."""
        if (path := self._files.get("chat_template.jinja")) and (text := read_text(path)).strip():
            return text
        for config in self._tokenizer, Config(self._files.get("chat_template.json")):
            template = config.get("chat_template", str, list, dict)
            if isinstance(template, list):
                entries = (entry for entry in template if isinstance(entry, dict))
                template = {str(entry.get("name")): entry.get("template") for entry in entries}
            if isinstance(template, dict):
                if not isinstance(template.get("default"), str):
                    raise config.invalid('chat_template, which needs a "default",', [*template])
                template = template["default"]
            if template:
                return str(template)
        return None
