import itertools

import numpy as np
import pytest
from harness import check, single

import graphkiln


def strings(*values):
    return np.array(values, object)


def test_normalizer_knows_letters_beyond_ascii():
    model, feeds = single(
        "StringNormalizer",
        strings(["École", "ПРИВЕТ", "Straße", "\udcff𐐀"]),
        stopwords=["привет"],
        case_change_action="LOWER",
    )
    check(model, feeds, [strings(["école", "straße", "\udcff𐐨"])])


def test_concat_broadcasts():
    check(*single("StringConcat", strings(["a"], ["ü"]), strings("", "x", "yz"), opset=20))


@pytest.mark.parametrize("delimiter", ["", " ", "--"])
@pytest.mark.parametrize("most", [-1, 0, 1])
def test_split_is_python_s(delimiter, most):
    texts = ["", "  ", "a", "  a \t b\nc", "--a----b--"]
    rows = [text.split(delimiter or None, most) for text in texts]
    padded = strings(*zip(*itertools.zip_longest(*rows, fillvalue=""), strict=True))
    model = single("StringSplit", strings(*texts), outputs=2, delimiter=delimiter, maxsplit=most)
    check(*model, [padded, np.array([len(row) for row in rows])])


TEXTS = strings(
    *("".join(letters) for n in range(5) for letters in itertools.product("abA1 \n", repeat=n)),
    *("é", "É", "日本", "a.b", "{", "a{,2}", "]", "-", "a-", "\t", "\\", "_"),
)


@pytest.mark.parametrize(
    "pattern",
    [
        *("", "a|b|", "(a|ab)(b|1)*", "(a*)*", "(|a)+b?", "a{2}", "(ab?){1,2}?1{0,}", "a{0}b"),
        *(".", ".+", "(?s).{2}", "(?i)aé?|é", "(?i:a)A", "((?i)a|b)a", "(?i)a(?-i)a", "(?P<n>a)+"),
        *(r"\w+\s\d", r"\W\S|\D", r"[^\d\s]+", r"[\Wa]", "[]a-]+", "(?i)[^a]", "[à-ü日本]+"),
        *("[本é-ü_-bà-ê日a]+", r"[^\wa-b0-1É]+", "[[:a]+", "[[:]+", "[[:alpha:]][[:a]"),
        *(
            "[[:alpha:][:space:]]+",
            "[[:^alnum:]]",
            r"\x61\x{62}|\141\t?|\\",
            r"\Qa.b\E+",
            "a{,2}|{",
        ),
        *(r"(?s).*\ba\b.*", r"a\B.*", "(?ms).*^a$.*", r"(?s).*a$.*|\Ab\z"),
    ],
)
def test_patterns_mean_what_they_do_in_re2(pattern):
    check(*single("RegexFullMatch", TEXTS, opset=20, pattern=pattern))


def test_matching_neither_backtracks_nor_recurses():
    texts = strings("a" * 200_000, "a" * 200_000 + "b")
    check(*single("RegexFullMatch", texts, pattern="(a|aa|a*)*b"), [np.array([False, True])])


@pytest.mark.parametrize(
    "pattern",
    [
        *("(", ")", "[a", "[b-a]", "*", "a**", "a{2,1}", "a{1001}", "\\", r"\1", r"\x6"),
        *(r"\p{Greek}", r"\p{L", r"\p{}", r"\p", r"\p{Cn}", r"(?i)\p{Lu}"),
        *("(?=a)", "(?<!a)", "[[:word2:]]", "(" * 100_000, "((a{1000}){1000}){1000}"),
    ],
    ids=lambda pattern: pattern[:30],
)
def test_bad_patterns_are_refused_at_load(pattern):
    with pytest.raises(graphkiln.Error, match="pattern"):
        graphkiln.load(single("RegexFullMatch", strings("a"), pattern=pattern)[0])


def test_a_long_class_is_read_and_searched_quickly():
    """Nothing ends the names that seem to start, and each letter would try every range."""
    pattern = "[^" + "[:a" * 500_000 + "]*"
    texts = strings("é" * 500_000, "é[")
    check(*single("RegexFullMatch", texts, pattern=pattern), [np.array([True, False])])


def test_a_long_delimiter_is_not_compared_anew_at_each_place():
    delimiter = "a" * 2**22 + "b"
    model = single("StringSplit", strings("a" * 2**22 + delimiter + "c"), delimiter=delimiter)
    loaded = graphkiln.load(model[0])
    assert loaded.run(model[1])["y0"].tolist() == [["a" * 2**22, "c"]]


NGRAMS = {
    "mode": "TF",
    "min_gram_length": 1,
    "max_gram_length": 3,
    "max_skip_count": 2,
    "pool_strings": [*"ab", *"abba", *"aba"],
    "ngram_counts": [0, 2, 6],
    "ngram_indexes": [4, 0, 1, 3, 2],
    "weights": [0.5, 1.5, 2.0, 3.0, 4.0],
}


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("shape", [(9,), (4, 7), (2, 0)])
def test_ngrams_of_strings(mode, shape):
    tokens = np.random.default_rng(0).choice(strings(*"abc"), shape)
    check(*single("TfIdfVectorizer", tokens, **NGRAMS | {"mode": mode}))


@pytest.mark.parametrize(
    "change",
    [
        {"ngram_counts": [0, 3, 6]},
        {"ngram_counts": [0, 2, 60]},
        {"ngram_indexes": [0, 1]},
        {"ngram_indexes": [0, 1, 2, 3, -1]},
        {"weights": [1.0]},
        {"min_gram_length": 0},
    ],
)
def test_a_pool_that_does_not_fit(change):
    with pytest.raises(graphkiln.ModelError, match=r"ngram_|weights|lengths"):
        graphkiln.load(single("TfIdfVectorizer", strings("a"), **NGRAMS | change)[0])
