"""ONNX Runtime's less common operators, and the experimental ones of early opsets."""

import numpy as np
import onnxruntime
import pytest
from contrib_cases import (
    F32,
    FLAT,
    I32,
    I64,
    IMAGES,
    STREAMS,
    TEXTS,
    cases,
    contrib,
    crops,
    decoder,
    hashes,
    old,
    sparse_attention,
    tokenizer,
    transposed_conv,
)
from harness import check, fix_shapes, normal, parse, reference

import graphkiln


def type_of(case):
    return case[0].graph.node[0].op_type


@pytest.mark.parametrize("case", cases(), ids=type_of)
def test_as_in_onnx_runtime(case):
    model, feeds = case
    expected = reference(model, feeds)
    check(model, feeds, expected)
    check(fix_shapes(model, feeds), feeds, expected)
    check(graphkiln.load(model).to_onnx(), feeds, expected)


@pytest.mark.parametrize(
    "case",
    [
        contrib("Inverse", np.float16(np.eye(3) * 3 + normal(3, 3))),
        contrib("ScaledSiLU", np.float16(FLAT), F32(0.3)),
        contrib("BranchwiseRMSNorm", np.float16(STREAMS * 300), normal(6)),
        contrib("HyperConnectionPreMix", np.float16(STREAMS), normal(2, 3, 4)),
    ],
    ids=type_of,
)
def test_float16(case):
    check(*case, tolerance=2**-10)


def in_shared_buffers(model, feeds):
    """ONNX Runtime's SparseAttention only updates its caches in place."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    values = {k: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for k, x in feeds.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize("options", [{}, {"packed": True, "rotary": True}])
@pytest.mark.parametrize(("queries", "lengths"), [(60, [60]), (1, [49, 49]), (1, [64])])
def test_sparse_attention(queries, lengths, options):
    case = sparse_attention(queries, lengths, **options)
    check(*case, in_shared_buffers(*case))


def test_each_batch_entry_of_sparse_attention_has_its_own_length():
    """ONNX Runtime gives other results for the shorter entry than it does for that one alone."""
    model, feeds = sparse_attention(1, [49, 33])
    entries = []
    for i, length in enumerate(feeds["x8"]):
        own = {name: feeds[name][i : i + 1] for name in ("x0", "x1", "x2", "x3", "x4", "x8")}
        entries.append(in_shared_buffers(model, feeds | own | {"x7": I32([length])}))
    check(model, feeds, [np.concatenate(parts) for parts in zip(*entries, strict=True)])


def test_a_decoder_takes_packed_projections():
    model, feeds = decoder()
    expected = reference(model, feeds)
    model.graph.node[0].input[1:3] = ["", ""]
    check(model, feeds | {"x0": np.dstack([feeds[f"x{i}"] for i in range(3)])}, expected)


def scan_of_opset_8(lengths):
    text = """g (int64[3] n, float[3, 2] start, float[3, 4, 2] x, float[2] w) => (total, sums) {
        total, sums = Scan<num_scan_inputs = 2, directions = [1, 0], body = b (s, u, v) => (t, r) {
            t = Add(s, u)
            p = Mul(t, w)
            r = Sub(p, v)
        }>(n, start, x, x)
    }"""
    feeds = {"n": I64(lengths), "start": normal(3, 2), "x": normal(3, 4, 2), "w": normal(2)}
    return parse(text, opset=8), feeds


def test_scan_of_opset_8_stops_at_each_length():
    check(*scan_of_opset_8([4, 1, 3]))
    for wrong in (5, -1):
        model, feeds = scan_of_opset_8([4, wrong, 3])
        with pytest.raises(graphkiln.InputError, match="Scan"):
            graphkiln.load(model).run(feeds)


def test_a_singular_matrix_has_no_finite_inverse():
    model, feeds = contrib("Inverse", F32([[[1, 2], [2, 4]], [[2, 0], [0, 4]]]))
    singular, regular = graphkiln.load(model).run(feeds)["y0"]
    assert not np.isfinite(singular).any()
    assert regular.tolist() == [[0.5, 0], [0, 0.25]]


def test_a_box_that_is_not_finite_lies_outside():
    boxes = F32([[np.nan, 0, np.nan, 1], [0, np.inf, 1, np.inf]])
    case = contrib(
        "CropAndResize", IMAGES, boxes, I32([0, 1]), I32([3, 3]), extrapolation_value=2.0
    )
    check(*case, [np.full((2, 3, 3, 3), 2, F32)])


@pytest.mark.parametrize(
    ("case", "shape", "dtype"),
    [
        (contrib("DynamicTimeWarping", normal(0, 4)), (2, 0), I32),
        (contrib("Inverse", normal(3, 0, 0)), (3, 0, 0), F32),
        (contrib("CDist", normal(0, 3), normal(2, 3)), (0, 2), F32),
        (contrib("CropAndResize", IMAGES, normal(0, 4), I32([]), I32([2, 2])), (0, 3, 2, 2), F32),
        (tokenizer(TEXTS[:0], tokenexp="a"), (0, 0), object),
    ],
)
def test_empty_operands(case, shape, dtype):
    check(*case, [np.empty(shape, dtype)])


def fed(case, **changes):
    return case[0], case[1] | changes


@pytest.mark.parametrize(
    ("message", "case"),
    [
        ("alpha", old("ScaledTanh", IMAGES, beta=1.0)),
        ("(?i:reshape)", old("ImageScaler", IMAGES, bias=[1.0])),
        ("4 numbers", old("Crop", IMAGES, border=[1, 1])),
        ("negative", old("Crop", IMAGES, border=[-1, 0, 0, 0])),
        ("split|shape", old("Crop", IMAGES, border=[4, 0, 3, 0])),
        ("split|shape", old("Crop", IMAGES, border=[0, 3, 0, 0], scale=[3, 1])),
        ("axis 5", contrib("ExpandDims", IMAGES, I32(5))),
        ("needs 1 axes", contrib("Unique", IMAGES, outputs=3)),
        ("cannot have type int32", contrib("MatMulInteger16", I32([[1]]), I32([[1]]))),
        ("pads", transposed_conv([1, 1, 1])),
        ('metric "cosine"', contrib("CDist", normal(2, 3), normal(2, 3), metric="cosine")),
        ("cannot multiply", contrib("CDist", normal(2, 3), normal(2, 4))),
        ("index 6", contrib("UnfoldTensor", IMAGES, size=7)),
        ("step is out of range", contrib("UnfoldTensor", IMAGES, size=2, step=0)),
        ("square", contrib("Inverse", IMAGES)),
        ("batch index 2", fed(crops([2, 2]), x2=I32([0, 0, 2, 0]))),
        ("batch index -1", fed(crops([2, 2]), x2=I32([0, 0, -1, 0]))),
        ("shape", fed(crops([2, 2]), x2=I32([0]))),
        ("two positive", crops([2, 0])),
        ("shape", crops([2, -1])),
        ('mode "cubic"', crops([2, 2], mode="cubic")),
        ("one matrix", contrib("DynamicTimeWarping", FLAT)),
        ("token 5", contrib("NGramRepeatBlock", I64([[5, 5]]), normal(1, 5), ngram_size=2)),
        ("token -1", contrib("NGramRepeatBlock", I64([[-1]]), normal(1, 5), ngram_size=1)),
        ("positive", contrib("NGramRepeatBlock", I64([[1]]), normal(1, 5), ngram_size=0)),
        ("batch sizes", contrib("NGramRepeatBlock", I64([[1]]), normal(2, 5), ngram_size=1)),
        ("(?i:reshape)", contrib("BranchwiseRMSNorm", FLAT, num_branches=5)),
        ("broadcast", contrib("HyperConnectionPreMix", STREAMS, normal(2, 3, 4, 5))),
        (
            "conv_norm_scale",
            contrib("EngramGate", *[STREAMS] * 2, FLAT[..., :6], *normal(2, 4, 6), outputs=2),
        ),
        ("zero", fed(hashes(I64), x2=np.zeros(6, I64))),
        ("zero", fed(hashes(I64), x2=np.full(6, -3))),
        ("have 4", contrib("MoEGroupRouter", FLAT, normal(24), top_k=5, n_group=6, constant=[1])),
        ("index 3", fed(hashes(I64), x1=I64([1, 3, 5]))),
        ("30", contrib("MoEGroupRouter", FLAT, normal(24), top_k=30)),
        ("index", decoder(beams=I32([2]), sources=np.full((2, 2, 6), 9, I32))),
        ("index 4", fed(sparse_attention(1, [9]), x6=np.full((2, 9), 4, I32))),
        ("index", sparse_attention(1, [99])),
        ("one or two axes", tokenizer(TEXTS.reshape(1, 2, 2), tokenexp="a")),
        ("cannot have type float32", tokenizer(normal(2), tokenexp="a")),
        ("separators or a tokenexp", tokenizer(TEXTS)),
        ("mincharnum", tokenizer(TEXTS, tokenexp="a", mincharnum=0)),
        ("single characters", tokenizer(TEXTS, separators=[""], mincharnum=2)),
        ("lacks a", tokenizer(TEXTS, separators=[" ", "("])),
        ("too large", tokenizer(TEXTS, separators=["(a{1000}){90}"] * 20)),
        ("cannot have type int8", contrib("MurmurHash3", np.int8([1]))),
    ],
    ids=lambda x: x if isinstance(x, str) else type_of(x),
)
def test_bad_nodes_are_refused(message, case):
    model, feeds = case
    for optimize in (False, True):
        with pytest.raises(graphkiln.Error, match=f'"node".*({message})'):
            graphkiln.load(model, optimize=optimize).run(feeds)
