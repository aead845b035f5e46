"""One node can be stopped, and keeps to memory_limit, however much it does with small operands."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from contrib_cases import tokenizer
from harness import assert_close, check, normal, parse, single
from onnx import numpy_helper
from trials import MEMORY_LIMIT, capped

import graphkiln
from graphkiln import ResourceError

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")


def ones(*shape):
    return np.ones(shape, np.float32)


def suppression():
    """No boxes overlap. The first class ends soon, so the calling thread waits for the second."""
    count = 2**18
    boxes = np.arange(count, dtype="f")[None, :, None] + np.float32([0, 0, 1, 1])
    scores = ones(1, 2, count)
    scores[0, 0, 3000:] = 0
    return single("NonMaxSuppression", boxes, scores, [count], ones(1), ones(1) / 2)


def chain_of_tests(rows, count=2**14):
    """Every tree is the same long chain."""
    zeros, last = [0] * count, [0] * (count - 1) + [1]
    following = [*range(1, count), 0]
    return single(
        "ai.onnx.ml.TreeEnsemble",
        ones(rows, 1),
        nodes_modes=numpy_helper.from_array(np.uint8(zeros)),
        nodes_splits=numpy_helper.from_array(ones(count)),
        nodes_featureids=zeros,
        nodes_truenodeids=following,
        nodes_falsenodeids=following,
        nodes_trueleafs=last,
        nodes_falseleafs=last,
        leaf_targetids=[0],
        leaf_weights=numpy_helper.from_array(ones(1)),
        tree_roots=zeros,
        constant=[0],
    )


def aligned(bins, **attributes):
    box = np.float32([[0, 0, 2, 2]])
    return single("RoiAlign", ones(1, 1, 2, 2), box, [0], output_height=bins, **attributes)


def recurrence(**options):
    return single("RNN", ones(2**15, 1, 1), ones(1, 1024, 1), ones(1, 1024, 1024), **options)


PORTABLE = ("RNN", "Conv")
LONG = {
    "NonMaxSuppression": suppression,
    "Det": lambda: single("Det", np.eye(2048, dtype="f"), constant=[0]),
    "Inverse": lambda: single("com.microsoft.Inverse", np.eye(2048, dtype="f"), constant=[0]),
    "Tokenizer": lambda: tokenizer(np.array(["a" * 2**20], object), tokenexp="(a*){1000}" * 8),
    "NGramRepeatBlock": lambda: single(
        "com.microsoft.NGramRepeatBlock", np.zeros((1, 2**19), int), ones(1, 1), ngram_size=2**18
    ),
    "RNN": recurrence,
    "tuned RNN": lambda: recurrence(constant=[1, 2]),
    "RegexFullMatch": lambda: single(
        "RegexFullMatch", np.array(["a" * 2**20], object), pattern="(a*){1000}" * 8
    ),
    "TfIdfVectorizer": lambda: single(
        "TfIdfVectorizer",
        np.ones(2**17, np.int64),
        mode="TF",
        min_gram_length=2,
        max_gram_length=2,
        max_skip_count=2**17,
        pool_int64s=[1, 1],
        ngram_counts=[0, 0],
        ngram_indexes=[0],
        constant=[0],
    ),
    "LRN": lambda: single("LRN", ones(1, 2**18), size=2**18),
    "ConvTranspose": lambda: single("ConvTranspose", ones(1, 1, 2**18), ones(1, 1, 2**17)),
    "CausalConvWithState": lambda: single(
        "CausalConvWithState", ones(1, 1, 2**18), ones(1, 1, 2**17), outputs=2
    ),
    "LinearAttention": lambda: single(
        "LinearAttention",
        *[ones(1, 2**12, 2**11)] * 3,
        q_num_heads=1,
        kv_num_heads=1,
        update_rule="linear",
        outputs=2,
        opset=27,
    ),
    "MoE": lambda: single(
        "com.microsoft.MoE", ones(2**12, 2**11), ones(2**12, 1), *[ones(1, 2**11, 2**11), None] * 2
    ),
    "RoiAlign": lambda: aligned(128, output_width=128, sampling_ratio=1024),
    "MaxRoiPool": lambda: single(
        "MaxRoiPool",
        ones(1, 1, 1024, 1024),
        ones(2**16, 1) * np.float32([0, 0, 0, 1024, 1024]),
        pooled_shape=[1, 1],
    ),
    "TreeEnsemble": lambda: chain_of_tests(64),
    # A whole tile of these would take gigabytes.
    "LpPool": lambda: single("LpPool", ones(1, 1, 2**17, 1), kernel_shape=[2**16, 1]),
    "Conv": lambda: single("Conv", ones(1, 1, 2**20, 1), ones(1, 1, 2**19, 1)),
    "GridSample": lambda: single(
        "GridSample", ones(1, 1, *[2] * 19), ones(*[1] * 19, 2**12, 19) * 0, opset=20
    ),
}


@pytest.mark.parametrize("name", LONG)
@capped
def test_a_timeout_stops_it(name):
    """Those with constant operands must not be computed at load either."""
    model, feeds = LONG[name]()
    loaded = graphkiln.load(model, optimize=name not in PORTABLE, threads=2)
    with pytest.raises(ResourceError, match="the run passed its timeout"):
        loaded.run(feeds, timeout=0.15)


def assert_stops_early(model, feeds, parts):
    start = time.process_time()
    model.run(feeds)
    whole = time.process_time() - start
    with pytest.raises(ResourceError, match="the run passed its timeout"):
        model.run(feeds, timeout=whole / parts)
    assert time.process_time() - start - whole < 0.7 * whole


def texts(count):
    return f"n = Constant<value_ints = [{count}]>() t = Expand(word, n)"


# Their time is about proportional to their operands. None has more than one row to share out.
LINEAR = {
    "TopK": "n = Shape(x) v, z = TopK(x, n)",
    "Unique": "z = Unique(x)",
    "LogCumSumExp": "w = Concat<axis = 0>(x, x) z = LogCumSumExp(w)",
    "RandomNormal": "z = RandomNormal<shape = [6000000]>()",
    "BlackmanWindow": "n = Constant<value_int = 8000000>() z = BlackmanWindow(n)",
    "Cast": "z = Cast<to = 8>(x)",
    "StringNormalizer": texts(1_000_000) + ' z = StringNormalizer<case_change_action = "UPPER">(t)',
    "StringSplit": texts(1_000_000) + " z = StringSplit(t)",
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", LINEAR)
@capped
def test_a_timeout_spares_most_of_the_work(name, threads):
    text = f"g (float[n] x, string[1] word) => (f) {{ {LINEAR[name]} f = Gather(z, zero) }}"
    model = graphkiln.load(parse(text, 29, zero=np.int64(0)), threads=threads)
    feeds = {"x": normal(2_000_000), "word": np.array(["one two three"], object)}
    assert_stops_early(model, feeds, 10)


def one_row(op_type):
    return single(op_type, np.zeros(20_000_000, np.float64))


def narrow_recurrence():
    return single("LSTM", ones(2_000_000, 1, 1), ones(1, 4, 1), ones(1, 4, 1), constant=[1, 2])


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "LSTM"])
def test_a_timeout_stops_a_single_task(name):
    model, feeds = narrow_recurrence() if name == "LSTM" else one_row(name)
    assert_stops_early(graphkiln.load(model, threads=1), feeds, 3)


@pytest.mark.parametrize("threads", [1, 2])
@capped
def test_ctrl_c_stops_it_and_the_model_goes_on(threads):
    model, feeds = suppression()
    loaded = graphkiln.load(model, threads=threads)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        loaded.run(feeds)
    assert loaded.run(feeds | {"x2": np.int64([1])})["y0"].tolist() == [[0, 0, 0], [0, 1, 0]]


def test_long_tasks_give_the_same_on_any_number_of_threads():
    x = np.eye(256) + np.tril(normal(5, 256, 256)) / 64
    model, feeds = single("Det", x)
    for threads in (1, 2, 3):
        y = graphkiln.load(model, threads=threads).run(feeds)["y0"]
        assert_close(y, x.diagonal(0, 1, 2).prod(1), 1e-9)


def endless_stack():
    body = "b (int64 i, bool c) => (bool d, float[0] z) { d = Identity(c) z = Identity(x) }"
    model = parse(f"g (int64 n, float[0] x) => (y) {{ y = Loop<body = {body}>(n) }}")
    return model, {"n": np.int64(2**62), "x": ones(0)}


VAST = {
    "RoiAlign": lambda: aligned(2**18, sampling_ratio=1024),
    "DFT": lambda: single("DFT", ones(1, 1, 1).astype("e"), np.int64(2**22 + 1), onesided=1),
    "Unique": lambda: single("Unique", ones(2**30, 0), axis=0),
    "Conv": lambda: single("Conv", ones(1, 0, 2**27), ones(1, 0, 2**27)),
    "ZipMap": lambda: single("ai.onnx.ml.ZipMap", ones(2**22, 1), classlabels_int64s=[1]),
    "Loop": endless_stack,
}


@pytest.mark.parametrize("name", VAST)
@capped
def test_vast_scratch_is_refused(name):
    model, feeds = VAST[name]()
    loaded = graphkiln.load(model, optimize=False, threads=1, memory_limit=4 * MEMORY_LIMIT)
    with pytest.raises(ResourceError, match="memory_limit"):
        loaded.run(feeds)


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes"),
    [
        ("MaxPool", [(1, 2, 2000)], {"kernel_shape": [1000], "pads": [9, 9], "outputs": 2}),
        ("Conv", [(1, 2**12, 70), (2, 2**12, 5)], {}),
        ("ConvTranspose", [(1, 2, 70), (2, 16, 1500)], {}),
    ],
)
def test_narrowed_tiles_are_right(op_type, shapes, attributes):
    check(*single(op_type, *(normal(*shape) for shape in shapes), **attributes))


@capped
def test_empty_slices_are_compared_at_once():
    model, feeds = single("Unique", ones(2**40, 2, 0), axis=1, outputs=4)
    assert graphkiln.load(model).run(feeds)["y3"].tolist() == [2]
