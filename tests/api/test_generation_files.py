"""The files beside a language model: where they are, what they hold, and untrusted templates."""

import json
import sys
import time

import onnx
import pytest
from harness import parse
from language_models import TEMPLATE, continuation, model, prompt_of, publish, tokenizer

import graphkiln
from graphkiln import InputError, ModelError, UnsupportedError
from graphkiln.generation import template

EXPECTED = continuation(prompt_of("hello"), 5)
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


def answer(source):
    return "".join(graphkiln.generate(source, "hello", max_tokens=5))


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("model.onnx", "model.onnx"),
        ("onnx/model.onnx", "."),
        ("onnx/model.onnx", "onnx"),
        ("onnx/model_q4.onnx", "onnx/model_q4.onnx"),
        ("decoder_model_merged.onnx", "."),
    ],
)
def test_a_source_is_a_folder_or_a_file_in_one(name, source, tmp_path, monkeypatch):
    monkeypatch.chdir(publish(tmp_path, name=name))
    (tmp_path / name).with_name("another.onnx").write_text("no model")
    assert answer(source) == EXPECTED


def test_a_folder_means_its_only_model_or_the_one_that_the_builder_names(tmp_path):
    assert answer(publish(tmp_path, name="phi.onnx")) == EXPECTED
    graphkiln.load(tmp_path / "phi.onnx").save(tmp_path / "phi.kiln")
    with pytest.raises(ModelError, match=r'several models; name one of "phi.kiln", "phi.onnx"'):
        answer(tmp_path)
    assert answer(tmp_path / "phi.kiln") == EXPECTED
    config = {"model": {"decoder": {"filename": "phi.onnx"}}}
    assert answer(publish(tmp_path, name="phi.onnx", genai_config=config)) == EXPECTED


@pytest.mark.parametrize(
    "configs",
    [
        {"tokenizer_config": TOKENS | {"chat_template": TEMPLATE}},
        {
            "tokenizer_config": TOKENS
            | {
                "chat_template": [
                    {"name": "tool_use", "template": "no"},
                    {"name": "default", "template": TEMPLATE},
                ]
            }
        },
        {"chat_template": {"chat_template": TEMPLATE}},
        {"template": TEMPLATE, "tokenizer_config": TOKENS | {"chat_template": "older"}},
    ],
)
def test_the_template_is_found_wherever_it_is_kept(configs, tmp_path):
    assert answer(publish(tmp_path, **{"template": None} | configs)) == EXPECTED


def test_files_may_come_from_windows_and_a_tokenizer_from_training(tmp_path):
    publish(tmp_path, template=TEMPLATE.replace("%}", "%}\n") + "\n", config={"eos_token_id": None})
    trained = tokenizer()
    trained.enable_truncation(3)
    trained.enable_padding(length=40)
    trained.save(str(tmp_path / "tokenizer.json"))
    for file in *tmp_path.glob("*.json"), tmp_path / "chat_template.jinja":
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert answer(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("tokenizer.json", None, "there is no tokenizer.json"),
        ("model.onnx", None, "holds no .onnx file"),
        ("tokenizer.json", b"{}", "cannot use the tokenizer"),
        ("config.json", b'{"a": 1,}', "config.json.* not valid JSON"),
        ("config.json", b"[" * 100_000, "not valid JSON"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", b'{"max_position_embeddings": "8k"}', "max_position_embeddings cannot be"),
        ("generation_config.json", b'{"eos_token_id": [[2]]}', "eos_token_id cannot be"),
        ("generation_config.json", b'{"do_sample": true, "top_p": 9}', "top_p must be"),
        ("genai_config.json", b'{"model": {"decoder": {"filename": "../a"}}}', 'lacks "../a"'),
        ("chat_template.jinja", b"\xff\xfe{\0", "UTF-8"),
        ("chat_template.jinja", b"\n{% if %}", "template fails: line 2"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_a_folder_lacks_or_has_wrong_is_named(name, contents, cause, tmp_path):
    file = publish(tmp_path / "folder") / name
    file.unlink() if contents is None else file.write_bytes(contents)
    with pytest.raises(ModelError, match=cause):
        answer(file.parent)


def test_what_is_no_language_model_is_refused(tmp_path):
    for name in "absent", "a question in the place of the source " * 9:
        with pytest.raises(ModelError, match="does not exist"):
            answer(tmp_path / name)
    publish(tmp_path, parse("g (float[1] x) => (y) { y = Relu(x) }"))
    with pytest.raises(ModelError, match='takes "input_ids"'):
        answer(tmp_path)
    with pytest.raises(ModelError, match="is not a model"):
        answer(tmp_path / "tokenizer.json")
    proto = model()
    proto.graph.input.append(onnx.helper.make_tensor_value_info("pixel_values", 1, [1]))
    with pytest.raises(UnsupportedError, match='needs the input "pixel_values"'):
        answer(publish(tmp_path, proto))


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(UnsupportedError, match=r'"chat" extra.*pip install tokenizers jinja2'):
        answer(".")


def test_templates_have_the_dialect_of_transformers():
    text = """\
  {% for message in messages %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
    {% break %}
  {% endfor %}
{{ tools is none }} {{ eos_token }} {{ strftime_now("%Y") }} {{ undefined }}.
"""
    before, actual, after = (
        time.strftime("%Y"),
        template.render(text, MESSAGES, TOKENS),
        time.strftime("%Y"),
    )
    first = json.dumps(MESSAGES[0], ensure_ascii=False)
    assert actual in {f"{first}True </s> {year} ." for year in (before, after)}
    with pytest.raises(InputError, match="refuses this conversation: no system role"):
        template.render("{{ raise_exception('no system role') }}", MESSAGES, {})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 'a' * 10**10 }}", "too much memory"),
        ("{{ 'a' | center(10**7) }}", "writes 10,000,000 characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        (
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
            "seconds",
        ),
    ],
)
def test_a_template_cannot_escape_or_exhaust_the_machine(text, cause, monkeypatch):
    monkeypatch.setattr(template, "MOST_SECONDS", 1 if cause == "seconds" else 5)
    with pytest.raises(ModelError, match=cause):
        template.render(text, MESSAGES, {})
