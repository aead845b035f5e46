"""Answers, conversations and sampling, on tiny models whose every token is known."""

import gc
import weakref
from itertools import islice

import numpy as np
import pytest
import tokenizers
from harness import assert_close, normal
from language_models import (
    END,
    OTHER_END,
    PLACES,
    START,
    continuation,
    logits_after,
    model,
    prompt_of,
    publish,
    saying,
)

import graphkiln
from graphkiln import InputError, ModelError
from graphkiln.generation import decoder, sampling
from graphkiln.generation.sampling import Sampler
from graphkiln.generation.tokenizer import Tokenizer
from graphkiln.session import Session

# Each kind of export, and whether its cache serves the next turn.
EXPORTS = {
    "usual": ({}, True),
    "int32": ({"integer": "int32"}, True),
    "cache_position": ({"inputs": ["cache_position", "num_logits_to_keep"]}, True),
    "one token a run": ({"length": "1"}, True),
    "recurrent": ({"state": "recurrent"}, True),
    "merged": ({"inputs": ["position_ids", "use_cache_branch"]}, False),
    "no cache": ({"inputs": [], "state": None}, False),
}


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("export", EXPORTS)
def test_a_conversation_is_what_the_model_says_after_all_of_it(
    export, optimize, tmp_path, monkeypatch
):
    monkeypatch.setattr(decoder, "PIECE", 4)
    options, keeps_cache = EXPORTS[export]
    chat = graphkiln.Chat(publish(tmp_path, model(**options)), max_tokens=6, optimize=optimize)
    first = "".join(chat.ask("hello there"))
    assert first == continuation(prompt_of("hello there"), 6)
    answer = chat.ask("and?")
    prompt = prompt_of("hello there", first, "and?")
    assert "".join(answer) == continuation(prompt, 6) == bytes(answer.tokens).decode()
    statistics = answer.statistics
    assert (statistics.prompt_tokens, statistics.answer_tokens) == (len(prompt), 6)
    assert statistics.cached_tokens == keeps_cache * (len(prompt_of("hello there")) + 5)
    assert statistics.tokens_per_second > 0 and statistics.finish_reason == "length"
    assert [message["role"] for message in chat.messages] == ["user", "assistant"] * 2


@pytest.mark.parametrize(("state", "cached"), [("cache", 5), ("recurrent", 0)])
def test_a_changed_history_is_read_again_from_where_it_differs(state, cached, tmp_path):
    chat = graphkiln.Chat(publish(tmp_path, model(state=state)), max_tokens=5)
    first = "".join(chat.ask("hello"))
    chat.messages[0]["content"] = "hey"
    answer = chat.ask("so")
    assert "".join(answer) == continuation(prompt_of("hey", first, "so"), 5)
    assert answer.statistics.cached_tokens == cached


def test_the_same_prompt_again_reads_its_last_token(tmp_path):
    chat = graphkiln.Chat(publish(tmp_path), system="be brief", max_tokens=5)
    first = "".join(chat.ask("hello"))
    chat.reset()
    assert chat.messages == [{"role": "system", "content": "be brief"}]
    answer = chat.ask("hello")
    assert (
        "".join(answer)
        == first
        == continuation([START, *b"s:be brief", END, *prompt_of("hello")[1:]], 5)
    )
    assert answer.statistics.cached_tokens == answer.statistics.prompt_tokens - 1


def test_an_answer_that_is_left_stays_as_far_as_it_was_read(tmp_path):
    chat = graphkiln.Chat(publish(tmp_path), max_tokens=9)
    left = chat.ask("hello")
    start = "".join(islice(left, 3))
    assert "".join(chat.ask("so")) == continuation(prompt_of("hello", start, "so"), 9)
    assert [*left] == []


@pytest.mark.parametrize("state", ["cache", "recurrent"])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_chat_goes_on_after_ctrl_c(state, has_run, tmp_path, monkeypatch):
    chat = graphkiln.Chat(publish(tmp_path, model(state=state)), max_tokens=9)
    answer, run = chat.ask("hello"), Session.run
    start = next(answer) + next(answer)

    def interrupted(*arguments):
        if has_run:
            run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Session, "run", interrupted)
        next(answer)
    assert "".join(chat.ask("so")) == continuation(prompt_of("hello", start, "so"), 9)


@pytest.mark.parametrize("name", ["model.onnx", "model.kiln"])
@pytest.mark.parametrize("optimize", [False, True])
def test_all_is_read_again_when_the_position_tables_change(name, optimize, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "PIECE", 3)
    graphkiln.load(publish(tmp_path, model(switch=8)) / "model.onnx").save(tmp_path / "model.kiln")
    reader = decoder.Decoder(tmp_path / name, optimize=optimize)

    def expect(logits, length):
        assert_close(logits, logits_after([*range(length)], -PLACES if length > 8 else PLACES))

    for length, cached in (7, 0), (8, 7), (9, 0), (14, 9), (11, 10), (5, 0), (20, 0):
        assert reader.rewind(range(length)) == cached
        expect(reader.read(range(cached, length)), length)
    reader.reset()
    for token in range(11):
        expect(reader.read([token]), token + 1)


def test_only_the_last_logits_are_computed(tmp_path):
    reader = decoder.Decoder(publish(tmp_path, model(inputs=[], state=None)) / "model.onnx")
    assert reader.model.run({"input_ids": [[1, 2, 3]]})["logits"].shape[1] == 1
    assert_close(reader.read([1, 2, 3]), logits_after([1, 2, 3]))


def test_dropping_a_chat_frees_its_model_at_once(tmp_path):
    chat = graphkiln.Chat(publish(tmp_path))
    next(chat.ask("hello"))
    loaded = weakref.ref(chat.model)
    gc.disable()
    try:
        del chat
        assert loaded() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("configs", "stop"),
    [
        ({}, END),
        ({"generation_config": {"eos_token_id": [END, OTHER_END]}}, OTHER_END),
        ({"genai_config": {"model": {"eos_token_id": OTHER_END}}}, OTHER_END),
        ({"config": {"text_config": {"eos_token_id": [0]}}}, 0),
        ({"tokenizer_config": {"eos_token": {"content": "<end>"}}}, OTHER_END),
        ({"tokenizer_config": {}, "special_tokens_map": {"eos_token": "<end>"}}, OTHER_END),
    ],
)
def test_an_answer_ends_at_a_stop_token(configs, stop, tmp_path):
    publish(tmp_path, model(successors=saying(*b"OK", stop)), **configs)
    answer = graphkiln.generate(tmp_path, "hello", max_tokens=9)
    assert [*answer] == ["O", "K"] and answer.statistics.finish_reason == "stop"


@pytest.mark.parametrize(
    "configs",
    [
        {"genai_config": {"model": {"context_length": 16}}},
        {"config": {"max_position_embeddings": 16}},
        {"config": {"n_positions": 16}},
    ],
)
def test_the_context_bounds_the_answer_and_the_prompt(configs, tmp_path):
    chat = graphkiln.Chat(publish(tmp_path, **configs))
    with pytest.raises(InputError, match=r"has 16 tokens.* context of 16"):
        chat.ask("0123456789")
    answer = chat.ask("hello")
    assert "".join(answer) == continuation(prompt_of("hello"), 5)
    assert answer.statistics.finish_reason == "context"


def test_a_base_model_continues_the_text(tmp_path):
    answer = graphkiln.generate(publish(tmp_path, template=None), "once upon", max_tokens=7)
    assert "".join(answer) == continuation([START, *b"once upon"], 7)


@pytest.mark.parametrize("message", ["hello", {"role": "user"}, {"role": "user", "content": None}])
def test_a_base_models_history_must_be_text(message, tmp_path):
    chat = graphkiln.Chat(publish(tmp_path, template=None))
    chat.messages.append(message)
    with pytest.raises(graphkiln.InputError, match="each of messages"):
        chat.ask("so")


def test_characters_come_whole_and_nothing_is_kept_back(tmp_path):
    publish(tmp_path, model(successors=saying(*"é陶🍵".encode(), OTHER_END, 0xFF, *b"!\xe2")))
    pieces = [*graphkiln.generate(tmp_path, "hello", max_tokens=13)]
    assert pieces == ["é", "陶", "🍵", "\ufffd!", "\ufffd"]


def test_spaces_between_words_survive_a_decoder_that_strips_the_first(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁pot": 1, "s": 2}, "s"))
    words.decoder = tokenizers.decoders.Metaspace()
    words.add_special_tokens(["<pad>"])
    words.save(str(tmp_path / "words.json"))
    stream = Tokenizer(tmp_path / "words.json").stream
    assert [*stream([0, 3, 1, 2], [])] == ["a", " pot", "s"]
    assert [*stream([1], [0])] == [" pot"]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_k": 0},
        {"top_k": 3},
        {"top_k": 0, "top_p": 0.8},
        {"temperature": 2, "top_k": 6, "top_p": 0.7},
        {"top_p": 0},
        {"temperature": 1e-300},
    ],
)
def test_samples_follow_the_distribution(settings, monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK", 5)
    logits = normal(12)
    logits[3] = -np.inf
    order = np.argsort(-logits)[: settings.get("top_k") or None]
    weights = np.exp((logits[order] - logits.max()).astype(float) / settings.get("temperature", 1))
    is_kept = (weights.cumsum() - weights) / weights.sum() < max(settings.get("top_p", 1), 1e-9)
    expected = np.zeros(12)
    expected[order[is_kept]] = weights[is_kept] / weights[is_kept].sum()
    sampler = Sampler(settings, {}, seed=0)
    shares = np.bincount([sampler(logits) for _ in range(4000)], minlength=12) / 4000
    assert np.abs(shares - expected).max() < 0.025 and not shares[expected == 0].any()


def test_the_files_say_how_to_sample_unless_the_user_does(tmp_path):
    def answer(**settings):
        return "".join(graphkiln.generate(tmp_path, "hello", max_tokens=20, **settings))

    greedy = continuation(prompt_of("hello"), 20)
    publish(tmp_path, generation_config={"temperature": 5})
    assert answer() == greedy
    publish(tmp_path, generation_config={"do_sample": True, "temperature": 5})
    assert answer(seed=1) == answer(seed=1) != answer(seed=2)
    assert answer(temperature=0) == answer(top_k=1) == greedy


@pytest.mark.parametrize("logit", [np.nan, np.inf])
def test_logits_that_are_not_numbers_are_an_error(logit):
    with pytest.raises(ModelError, match="no token can be chosen"):
        Sampler({}, {}, None)(np.float32([0, logit, 1]))


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 0},
        {"max_tokens": 2.5},
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": "3"},
        {"top_p": 1.5},
        {"seed": -1},
        {"system": 3},
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_read(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        graphkiln.Chat("nowhere", **settings)


@pytest.mark.parametrize(("question", "cause"), [(b"hi", "must be a str"), ("\udce9", "UTF-8")])
def test_a_bad_question_leaves_no_trace(question, cause, tmp_path):
    chat = graphkiln.Chat(publish(tmp_path))
    with pytest.raises(InputError, match=cause):
        chat.ask(question)
    assert chat.messages == []
