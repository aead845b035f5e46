"""Tokenizer, and the scikit-learn pipelines that start with it."""

import itertools

import numpy as np
import pytest
from contrib_cases import tokenizer
from harness import assert_close, check, reference

import graphkiln

WORDS = np.array(
    ["".join(letters) for n in range(6) for letters in itertools.product("abé \n", repeat=n)],
    object,
)


@pytest.mark.parametrize("shortest", [1, 2])
@pytest.mark.parametrize(
    "pattern",
    [
        *("a+", "a|ab|abé", "a*", "(a|b)*?é", "a?b?", "..", r"\S+", r"\b\w+\b", r"\Ba", "^a|b$"),
        *("(?m)^.+$", "(?i)É+", "a|a.*b", r"\pL{2,3}", r"\Qab\E+"),
    ],
)
def test_tokens_are_the_leftmost_and_longest_matches(pattern, shortest):
    check(*tokenizer(WORDS, tokenexp=pattern, mincharnum=shortest))


@pytest.mark.parametrize("shortest", [1, 2])
@pytest.mark.parametrize("separators", [[" "], [r"\s+", "é"], ["ab", "a"], [" ", "^a"], ["a|ab"]])
def test_each_separator_cuts_what_those_before_it_left(separators, shortest):
    check(*tokenizer(WORDS, separators=separators, mincharnum=shortest))


def test_an_empty_separator_takes_a_character():
    case = tokenizer(np.array(["éé,xéé", "é"], object), separators=[r",|\b"])
    check(*case, [np.array([["éé", "é"], ["é", "#"]], object)])


def test_a_search_does_not_start_over_for_each_token():
    """Each search for one match would read to the end, in the hope of a "b"."""
    model, feeds = tokenizer(np.array(["a" * 300_000], object), tokenexp="a|a.*b")
    assert graphkiln.load(model).run(feeds)["y0"].tolist() == [["a"] * 300_000]


def test_padding_counts_towards_the_memory_limit():
    texts = np.array(["a " * 1000] + [""] * 1000, object)
    model, feeds = tokenizer(texts, tokenexp="a", pad_value="#" * 10_000)
    with pytest.raises(graphkiln.ResourceError, match="memory_limit"):
        graphkiln.load(model, memory_limit=2**28).run(feeds)


def test_separators_are_limited():
    with pytest.raises(graphkiln.ModelError, match="over 16384 separators"):
        graphkiln.load(tokenizer(WORDS, separators=[""] * (2**14 + 1))[0])


CORPUS = [
    "This is the first document.",
    "This document is the second document, isn't it?",
    "And THIS is the third one: naïve café_au_lait 42",
    "Is this the first document?",
]
QUERIES = np.array([*CORPUS, "", "?!", "Unseen words; the FIRST Café"], object)


@pytest.mark.parametrize("shape", [[None], [None, 1]])
@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("CountVectorizer", {}, {}),
        ("CountVectorizer", {"binary": True, "lowercase": False}, {"tokenexp": r"\pL+"}),
        ("TfidfVectorizer", {"ngram_range": (1, 3), "sublinear_tf": True}, {}),
        ("TfidfVectorizer", {"stop_words": ["the", "is"], "norm": "l1"}, {}),
        ("TfidfVectorizer", {"analyzer": "char", "ngram_range": (1, 2)}, {}),
        ("TfidfVectorizer", {"token_pattern": r"\b\w+\b"}, {"keep_empty_string": True}),
        ("TfidfVectorizer", {"min_df": 2}, {"separators": [" ", "[.,:;?!]"], "nan": True}),
    ],
)
def test_vectorizers(kind, settings, options, shape):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.feature_extraction import text

    vectorizer = getattr(text, kind)(**settings).fit(CORPUS)
    types = [("text", skl2onnx.common.data_types.StringTensorType(shape))]
    options = {id(vectorizer): options | {"locale": "C.UTF-8"}}
    model = skl2onnx.to_onnx(vectorizer, initial_types=types, options=options)
    check(model, {"text": QUERIES.reshape([size or -1 for size in shape])})


def test_a_classifier_of_texts():
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(CORPUS, [*"abca"])
    options = {TfidfVectorizer: {"locale": "C.UTF-8"}, LogisticRegression: {"zipmap": False}}
    model = skl2onnx.to_onnx(pipeline, np.array(CORPUS), options=options)
    check(model, {"X": QUERIES})


@pytest.mark.parametrize("signs", [False, True])
def test_feature_hasher(signs):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.feature_extraction import FeatureHasher

    rows = [text.split()[:4] for text in CORPUS]
    hasher = FeatureHasher(16, input_type="string", alternate_sign=signs, dtype=np.float32)
    types = [("text", skl2onnx.common.data_types.StringTensorType([None, 4]))]
    model = skl2onnx.to_onnx(hasher.fit(rows), initial_types=types)
    feeds = {"text": np.array(rows, object)}
    check(model, feeds)
    assert_close(reference(model, feeds), [hasher.transform(rows).toarray()])
