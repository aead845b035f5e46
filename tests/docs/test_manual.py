"""The commands and Python snippets of the README and the docs run as they are written."""

import re
import shlex
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import normal, parse

import graphkiln
from graphkiln import cli
from graphkiln._engine.options import CUSTOM_KERNELS
from graphkiln.reports import timing

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What needs a download, an accelerator, an MPI job or other engines. Such commands are only parsed.
ELSEWHERE = re.compile(r"hf://|torch\.|nvidia|mpiexec|distributed|graphkiln bench")


def blocks(page):
    fenced = re.findall(r"^ *```(\w+)\n(.*?)^ *```", page.read_text(), re.M | re.S)
    return [(kind, textwrap.dedent(text)) for kind, text in fenced if kind in ("sh", "python")]


def needs_more(text):
    return ELSEWHERE.search(re.sub(r"#.*", "", text))


@pytest.fixture
def given(page, command, monkeypatch):
    """The files and variables that the pages take for granted. What a page omits has a default."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path.cwd()))
    monkeypatch.setattr(timing, "measure_peak", lambda *_: timing.Peak(1, 1))
    x, ids, photo = normal(1, 4), np.int64([[1]]), normal(1, 3, 8, 8)
    proto = parse(
        """g (float[batch, 4] x, float[1, 3, ?, ?] pixel_values,
              int64[1, sequence_length] input_ids, int64[1, ?] past) => (y, z, logits, present) {
            y = Add(x, x)  z = Relu(pixel_values)
            present = Concat<axis=1>(past, input_ids)  logits = Cast<to=1>(present) }""",
        pixel_values=photo,
        input_ids=ids,
        past=ids,
        **({"x": x} if page.name == "memory.md" else {}),
    )
    onnx.save(proto, "model.onnx")
    np.save("photo.npy", photo)
    np.savez("inputs.npz", x=x)
    model = graphkiln.load(proto)
    values = {"model": model, "model_proto": proto, "x": x, "sample": x, "tokens": [ids, ids]}
    yield values | {"graphkiln": graphkiln, "onnx": onnx}
    for entry in list(CUSTOM_KERNELS.values()):
        entry.owner.remove()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_a_page_runs_from_top_to_bottom(page, given, command):
    for kind, text in blocks(page):
        if kind == "python":
            code = compile(text, page.name, "exec")
            if not needs_more(text):
                exec(code, given)
            continue
        for line in text.splitlines():
            if found := re.search(r"(?:^|bin/|-n \d+ )graphkiln (.*)", line):
                words = shlex.split(found[1], comments=True)
                cli._parse(words)
                if not needs_more(line):
                    status, _, errors = command(*words)
                    assert status == 0, f"{line}\n{errors}"


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return ["", *(re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles)]

    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)# ]*)#?([^) ]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
