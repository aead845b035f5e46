"""One-node models of ONNX Runtime's less common operators, for their tests and for the fuzzer."""

import numpy as np
from harness import codes, normal, single
from onnx import TensorProto

F32, I32, I64 = np.float32, np.int32, np.int64
IMAGES = normal(2, 3, 5, 6)
STREAMS, FLAT = normal(2, 3, 4, 6), normal(2, 3, 24)
TEXTS = np.array(["Naïve, café-au-lait  x2", "", "a bb; ccc.\n日本語 d", " ;"], object)


def old(op, *inputs, **options):
    return single(op, *inputs, opset=8, **options)


def contrib(op, *inputs, **options):
    return single(f"com.microsoft.{op}", *inputs, **options)


def integers(dtype, end, *shape):
    return np.random.default_rng([end, *shape]).integers(0, end, shape).astype(dtype)


def tokenizer(texts, **options):
    return contrib("Tokenizer", texts, **{"mark": 0, "mincharnum": 1, "pad_value": "#"} | options)


def quantized_conv(x, **options):
    weights = [codes(np.int8, 4, 3, 3, 2) // 4, F32([0.01, 0.02, 0.005, 0.01]), np.int8([0] * 4)]
    result = [F32(0.73), np.uint8(120), I32([5, -70, 0, 300])]
    return contrib("QLinearConv", x, F32(0.031), np.uint8(100), *weights, *result, **options)


def transposed_conv(*rest, **options):
    weights = normal(3, 2, 3, 3)
    return contrib(
        "ConvTransposeWithDynamicPads", IMAGES, weights, *rest, strides=[2, 1], **options
    )


def crops(size, **options):
    boxes = F32([[0, 0, 1, 1], [0.1, 0.3, 0.8, 0.7], [0.9, 1, 0.2, 0], [-0.3, 0.5, 0.6, 1.4]])
    return contrib("CropAndResize", IMAGES, boxes, I32([1, 0, 1, 0]), I32(size), **options)


def hashes(dtype, *rest, length=9, **options):
    ids, sizes = integers(dtype, 5, 2, length), dtype([7, 11, 13, 101, 1009, 5])
    options |= {"max_ngram_size": 4, "n_head_per_ngram": 2, "pad_id": 3, "outputs": 2}
    return contrib("NGramHashMapping", ids, codes(dtype, 4), sizes, *rest, **options)


def without(case, *outputs):
    graph = case[0].graph
    for place in reversed(outputs):
        graph.node[0].output[place] = ""
        del graph.output[place]
    return case


def full_scores(*inputs):
    return without(contrib("MoEGroupRouter", *inputs, top_k=2, outputs=3), 0)


def decoder(*, mask=None, added=None, beams=None, sources=None):
    x, past = normal(3, 4, 1, 8), normal(2, 4, 2, 6, 4)
    return contrib(
        "DecoderMaskedMultiHeadAttention",
        *(*x, mask, added, *past, I32([3]), beams, sources, normal(24)),
        num_heads=2,
        past_present_share_buffer=1,
        outputs=3,
    )


def sparse_attention(queries, lengths, *, packed=False, rotary=False):
    """Two layouts of four blocks of 16, of which the first is padded."""
    rows = I32([[0, 1, 3, 5, 7], [0, 1, 3, 6, 9]])
    columns = I32([[0, 0, 1, 1, 2, 1, 3, -1, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]])
    batch, x = len(lengths), normal(len(lengths), queries, 96)
    operands = [x, None, None] if packed else [part.copy() for part in np.split(x, [64, 80], 2)]
    tables = list(normal(2, 64, 8)) if rotary else []
    return contrib(
        "SparseAttention",
        *(*operands, *normal(2, batch, 1, 64, 16), rows, columns),
        *(I32([max(lengths)]), I32(lengths), *tables),
        num_heads=4,
        kv_num_heads=1,
        sparse_block_size=16,
        do_rotary=int(rotary),
        outputs=3,
    )


def spellings():
    yield old("Affine", IMAGES, alpha=2.5, beta=-1.0)
    yield old("Affine", IMAGES)
    yield old("Scale", IMAGES, scale=0.3)
    yield old("ScaledTanh", IMAGES, alpha=1.7, beta=0.6)
    yield old("ParametricSoftplus", IMAGES * 100, alpha=0.5, beta=2.0)
    yield old("ImageScaler", IMAGES, scale=0.5, bias=[1.0, -2.0, 3.0])
    yield old("Crop", IMAGES, border=[1, 0, 3, 2])
    yield old("Crop", IMAGES, border=[2, 1, 0, 0], scale=[3, 4])
    yield old("DynamicSlice", IMAGES, I32([1, -4]), I32([9, -1]), I32([1, 3]))
    yield old("DynamicSlice", TEXTS, [1], [3])
    for across, scaled in np.ndindex(2, 2):
        settings = {"across_channels": across, "normalize_variance": scaled}
        yield old("MeanVarianceNormalization", IMAGES, **settings)
    yield single("MemcpyFromHost", IMAGES)
    yield single("MemcpyToHost", I64([1, 2]))
    yield contrib("SampleOp", IMAGES)
    yield contrib("ExpandDims", IMAGES, I32(-2))
    yield contrib("ExpandDims", TEXTS, I32(0), constant=[1])
    yield contrib("GatherND", IMAGES, I32([[[1, 2], [0, -1]]]))
    yield contrib("GridSample", IMAGES, normal(2, 4, 3, 2))
    for mode, padding in [("nearest", "border"), ("bicubic", "reflection")]:
        settings = {"mode": mode, "padding_mode": padding, "align_corners": 1}
        yield contrib("GridSample", IMAGES, normal(2, 4, 3, 2), **settings)
    yield contrib("Pad", normal(3, 4), [[1, 0, -1, 2]], F32([7]))
    yield contrib("Pad", normal(3, 4), [1, 2, 0, 3], mode="reflect")
    yield contrib("Range", I32([2]), I32([7]))
    yield contrib("Range", F32(2), F32(-1), F32(-0.75))
    yield contrib("Trilu", IMAGES)
    yield contrib("Trilu", IMAGES, I64(-1), upper=0)
    yield contrib("Unique", F32([2, 1, 1, 3, 4, 3]), outputs=3)
    yield contrib("TransposeMatMul", IMAGES, normal(4, 5), transA=1, transB=1, alpha=0.5)
    yield contrib("MatMulInteger16", codes(np.int16, 3, 9), codes(np.int16, 9, 4))
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1}
    yield contrib("NhwcMaxPool", codes(np.int8, 2, 6, 7, 3), **window)
    yield quantized_conv(codes(np.uint8, 2, 3, 5, 6), pads=[1, 0, 1, 1])
    yield quantized_conv(codes(np.uint8, 2, 5, 6, 3), channels_last=1, strides=[2, 1])
    yield transposed_conv([1, 0, 2, 1], normal(2), output_padding=[1, 0])
    yield transposed_conv([1, 0, 2, 1], normal(2), constant=[2])
    yield transposed_conv([0, 1, 1, 1], dilations=[2, 2])


def library_functions():
    yield contrib("CDist", normal(5, 7), normal(3, 7), metric="sqeuclidean")
    yield contrib("CDist", *normal(2, 4, 3).astype("d"), metric="euclidean", constant=[1])
    yield contrib("UnfoldTensor", IMAGES, size=3)
    yield contrib("UnfoldTensor", codes(I64, 2, 9, 3), dim=1, size=2, step=3)
    yield contrib("Inverse", normal(2, 3, 4, 4).astype("d"))
    yield contrib("Inverse", F32([[0, 2, 0], [0, 0, 4], [1, 1, 0]]))
    for size in [(4, 3), (1, 1), (9, 1)]:
        yield crops(size, extrapolation_value=7.0)
        yield crops(size, mode="nearest", constant=[3])
    yield contrib("DynamicTimeWarping", normal(7, 12))
    yield contrib("DynamicTimeWarping", integers(F32, 2, 1, 9, 6))
    for size in (1, 2, 3, 13):
        yield contrib("NGramRepeatBlock", integers(I64, 3, 4, 12), normal(4, 5), ngram_size=size)


def layers():
    yield contrib("BranchwiseRMSNorm", STREAMS)
    for shape in [(24,), (4, 6), (6,)]:
        yield contrib("BranchwiseRMSNorm", FLAT, normal(*shape), num_branches=4, epsilon=0.1)
    yield contrib("HyperConnectionPreMix", FLAT, FLAT[::-1].copy(), num_branches=4)
    for shape in [(4,), (4, 1), (4, 6)]:
        gates, block = normal(2, 3, *shape, seed=1), normal(2, 3, 6)
        yield contrib("HyperConnectionPreMix", STREAMS, gates, reduction_scale=0.5)
        yield contrib("HyperConnectionPostMix", STREAMS, block, gates)
        mix = normal(2, 3, 4, 4)
        yield contrib("HyperConnectionPostMix", FLAT, block, gates, mix, num_branches=4)
    yield contrib("ScaledSiLU", FLAT, alpha=0.25)
    yield contrib("ScaledSiLU", FLAT, F32(3), alpha=0.25)
    operands = (*normal(2, 2, 3, 4, 6), normal(2, 3, 6), *normal(3, 4, 6))
    yield contrib("EngramGate", *operands[:5], epsilon=0.01)
    yield contrib("EngramGate", *operands, outputs=2)
    segments = I32([[0, 0, 1, 1, 1, 1, 0, 1, 1], [4, 4, 4, 4, 4, 2, 2, 2, 2]])
    yield hashes(I64)
    yield hashes(I32, integers(I32, 5, 2, 3), I32(range(0, 600, 100)), length=2)
    yield hashes(I64, None, None, I64(2))
    yield hashes(I64, integers(I64, 5, 2, 3), None, I64(2), reset_on_eos=1)
    yield hashes(I32, integers(I32, 5, 2, 3), None, None, segments)
    yield hashes(I32, None, None, I32(2), segments, reset_on_eos=1)
    yield contrib("MoEGroupRouter", FLAT, normal(24), top_k=3)
    groups = {"n_group": 6, "topk_group": 2, "group_topk": 3, "router_sentinel": -50.0}
    yield contrib("MoEGroupRouter", FLAT, normal(24), top_k=5, **groups)
    yield contrib("MoEGroupRouter", integers(F32, 2, 9, 24), np.zeros(24, F32), top_k=5, **groups)
    yield full_scores(FLAT, normal(24))
    yield full_scores(normal(3, 256), normal(4), normal(4, 256) / 16)
    yield decoder()
    yield decoder(mask=I32([[1, 1, 1, 1], [0, 1, 1, 1]] * 2), added=normal(1, 2, 1, 4))
    yield decoder(beams=I32([2]), sources=integers(I32, 2, 2, 2, 6))
    cross = (normal(2, 1, 8), *normal(2, 2, 2, 5, 4))
    yield contrib("DecoderMaskedMultiHeadAttention", *cross, num_heads=2, scale=0.3)
    scored = contrib("DecoderMaskedMultiHeadAttention", *cross, num_heads=2, output_qk=1, outputs=4)
    scored[0].graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    yield without(scored, 1, 2)


def text():
    yield tokenizer(TEXTS, tokenexp="[a-zA-Z0-9_]+", mincharnum=2)
    yield tokenizer(TEXTS.reshape(2, 2), tokenexp=r"\pL+|\d", mark=1)
    yield tokenizer(TEXTS, separators=[" ", "[;,.]+"], mark=1, pad_value="")
    yield tokenizer(TEXTS, separators=[""])
    yield tokenizer(TEXTS, tokenexp=".", mark=1)
    yield tokenizer(TEXTS, tokenexp="z", mark=1)
    yield contrib("MurmurHash3", TEXTS, positive=0)
    for dtype in (I32, np.uint32, I64, np.uint64):
        yield contrib("MurmurHash3", codes(dtype, 2, 3), seed=42)
    yield contrib("MurmurHash3", normal(5), seed=2**32 - 1, positive=0)
    yield contrib("MurmurHash3", normal(5).astype("d"))


def cases():
    return [*spellings(), *library_functions(), *layers(), *text()]
