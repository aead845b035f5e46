"""hf:// sources, against a stand-in for the hub on the loopback interface."""

import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
from urllib.parse import unquote

import language_models
import numpy as np
import onnx
import pytest
from harness import parse

import graphkiln
from graphkiln._engine import hub

COMMITS = {"main": "a" * 40, "v1": "b" * 40, "refs/pr/7": "b" * 40, "talk": "c" * 40}
ADDRESS = re.compile(r"(?:/spaces)?/potter/(?:net|talker)/resolve/([^/]+)/(.+)")
SCRIPT = """
import sys, numpy, graphkiln
for url in sys.argv[1:]:
    try:
        if "/talker" in url:
            print("".join(graphkiln.generate(url, "hi", max_tokens=4)))
        else:
            print(graphkiln.load(url).run({"x": numpy.zeros(1, "f")})["y"][0])
    except graphkiln.Error as error:
        print(type(error).__name__, " ".join(str(error).split()))
"""


def adding(value, location=None):
    """A model that adds `value`, and the bytes of that weight."""
    model = parse("g (float[1] x) => (y) { y = Add(x, w) }", w=np.float32([value]))
    (weight,) = model.graph.initializer
    data = weight.raw_data
    if location:
        onnx.external_data_helper.set_external_data(weight, location)
        weight.ClearField("raw_data")
    return model.SerializeToString(), data


FILES = {
    (COMMITS["main"], "model.onnx"): adding(1)[0],
    (COMMITS["v1"], "model.onnx"): adding(2)[0],
    (COMMITS["v1"], "onnx/split.onnx"): adding(3, "data/weights.bin")[0],
    (COMMITS["v1"], "onnx/data/weights.bin"): adding(3)[1],
    (COMMITS["main"], "onnx/outside.onnx"): adding(4, "../model.onnx")[0],
    (COMMITS["main"], "bereft.onnx"): adding(5, "lost.bin")[0],
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        found = ADDRESS.fullmatch(self.path)
        revision, file = found.groups() if found else ("", "")
        commit = COMMITS.get(unquote(revision), revision)
        body = FILES.get((commit, file), b"")
        self.send_response(200 if body else 404)
        if not found:
            self.send_header("X-Error-Code", "RepoNotFound")
        elif commit not in COMMITS.values():
            self.send_header("X-Error-Code", "RevisionNotFound")
        elif not body:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        if not self.path.startswith("/api/models/potter/talker/tree/"):
            self.wfile.write(self.do_HEAD())
            return
        names = [file for commit, file in FILES if commit == COMMITS["talk"]]
        self.send_response(200)
        self.end_headers()
        entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
        self.wfile.write(json.dumps(entries).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def load(tmp_path):
    """Loads and runs URLs in a new process, since the client reads its settings on import."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {
        "HF_HOME": str(tmp_path),
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
    }

    def run(*urls, **variables):
        words = [sys.executable, "-c", SCRIPT, *urls]
        return subprocess.check_output(words, env=environment | variables, text=True).splitlines()

    yield run
    server.shutdown()
    server.server_close()


def test_revisions_and_external_weights_are_fetched_then_served_offline(load):
    urls = (
        "hf://potter/net/model.onnx",
        "hf://potter/net@v1/model.onnx",
        "hf://potter/net@refs/pr/7/model.onnx",
        f"hf://potter/net@{COMMITS['v1']}/model.onnx",
        "hf://potter/net@v1/onnx/split.onnx",
    )
    expected = ["1.0", "2.0", "2.0", "2.0", "3.0"]
    assert load(*urls) == expected
    *cached, new = load(*urls, "hf://potter/net/bereft.onnx", HF_HUB_OFFLINE="1")
    assert cached == expected
    assert new.startswith('ResourceError "bereft.onnx" of "potter/net" is not in the cache')


def test_addresses_from_the_site_and_with_a_kind_load_that_file(load, monkeypatch):
    split = onnx.load_from_string(FILES[COMMITS["v1"], "onnx/split.onnx"])
    monkeypatch.setitem(FILES, (COMMITS["v1"], "onnx/text%20form"), str(split).encode())
    cases = {
        "hf://models/potter/net@v1/model.onnx": "2.0",
        "hf://spaces/potter/net/model.onnx": "1.0",
        "https://huggingface.co/potter/net/blob/main/model.onnx": "1.0",
        "https://huggingface.co/potter/net/resolve/v1/model.onnx?download=true": "2.0",
        "https://hf.co/potter/net/blob/refs%2Fpr%2F7/onnx/text%20form#L1": "3.0",
    }
    assert load(*cases) == [*cases.values()]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("a/b/blob/refs/pr/7/c/d.onnx", ("model", "a/b", "refs/pr/7", "c/d.onnx")),
        ("gpt2/resolve/main/onnx/d.onnx", ("model", "gpt2", "main", "onnx/d.onnx")),
        ("a/blob/raw/v%2F1/blob/d%3F.onnx?x=/y", ("model", "a/blob", "v/1", "blob/d?.onnx")),
        ("datasets/a/b/tree/main", ("dataset", "a/b", "main", "")),
        ("a/b/?library=onnx", ("model", "a/b", None, "")),
    ],
)
def test_a_page_is_taken_apart(page, expected):
    assert hub.Address.parsed(f"https://huggingface.co/{page}") == expected


@pytest.mark.parametrize(
    "url",
    [
        "https://huggingface.co.example/a/b/blob/main/m.onnx",
        "https://huggingface.co/a/b/blob/main/%2E%2E/m.onnx",
        "https://huggingface.co/a/b/discussions/1",
    ],
)
def test_any_other_address_is_refused(url):
    with pytest.raises(graphkiln.ModelError, match="download the model, and load it by its path"):
        hub.Address.parsed(url)


def test_a_language_model_comes_with_its_tokenizer_and_no_other_model(load, tmp_path, monkeypatch):
    folder = language_models.publish(tmp_path / "source", name="onnx/model.onnx")
    shouting = language_models.model(successors=language_models.saying(*b"WHAT"))
    onnx.save(shouting, folder / "onnx/model_q4.onnx", save_as_external_data=True, location="q4")
    (folder / "onnx/model_fp16.onnx").write_text("never fetched")
    for file in filter(os.path.isfile, folder.rglob("*")):
        monkeypatch.setitem(
            FILES, (COMMITS["talk"], str(file.relative_to(folder))), file.read_bytes()
        )
    urls = [f"hf://potter/talker@talk{path}" for path in ("", "/onnx/", "/onnx/model_q4.onnx")]
    expected = [language_models.continuation(language_models.prompt_of("hi"), 4)] * 2 + ["WHAT"]
    *answers, absent = load(*urls, "hf://potter/talker@talk/other.onnx")
    assert answers == expected and "does not exist" in absent
    assert not [*tmp_path.glob("hub/**/model_fp16.onnx")]
    *answers, uncached = load(*urls, "hf://potter/talker", HF_HUB_OFFLINE="1")
    assert answers == expected and uncached.startswith("ResourceError")


def test_what_the_hub_lacks_is_named(load):
    cases = {
        "hf://potter/jar/model.onnx": 'no model "potter/jar"',
        "hf://potter/net@v9/model.onnx": 'no revision "v9"',
        "hf://potter/net/other.onnx": 'no file "other.onnx"',
        "hf://potter/net/bereft.onnx": 'no file "lost.bin"',
        "hf://potter/net/onnx/outside.onnx": "outside its own folder",
    }
    for line, message in zip(load(*cases), cases.values(), strict=True):
        assert line.startswith("ModelError") and message in line


@pytest.mark.parametrize("url", ["hf://", "hf://a/b", "hf://a/b@/m.onnx", "hf://a/b/../m.onnx"])
def test_a_malformed_address_is_refused(url):
    with pytest.raises(graphkiln.ModelError, match="not of the form"):
        hub.download(url)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(graphkiln.UnsupportedError, match="pip install huggingface_hub"):
        graphkiln.load("hf://potter/net/model.onnx")
