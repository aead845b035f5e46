"""The cases of the operator sweep: one node each, in a usual type and at a realistic size."""

import numpy as np
from onnx import TensorProto, parser
from operator_inputs import (
    Fed,
    Random,
    case,
    codes,
    ensemble,
    floats,
    forest,
    machine,
    noise,
    numbers,
    real,
    scales,
    texts,
    weight,
    whole,
)

ML = "ai.onnx.ml."
SHAPE = (512, 768)
X, F64, F16 = real(*SHAPE), real(*SHAPE, dtype="float64"), real(*SHAPE, dtype="float16")
POSITIVE, NEAR_ONE = Random(SHAPE, low=1, high=3), Random(SHAPE, low=0.99, high=1.01)
I64, I32 = whole(*SHAPE, low=1), whole(*SHAPE, dtype="int32", low=1)
U8, MASK = whole(*SHAPE, dtype="uint8", high=256), whole(*SHAPE, dtype="bool", high=2)
ROW, TOKENS, HEADS = weight(768), real(1, 128, 768), real(1, 12, 128, 64)
MAP, BYTE_MAP = real(1, 64, 56, 56), whole(1, 64, 56, 56, dtype="uint8", high=256)
PHOTO, BYTE_PHOTO = real(1, 3, 480, 640), whole(1, 3, 480, 640, dtype="uint8", high=256)
GRID, STEPS, FEATURES = real(1, 56, 56, 2), real(64, 1, 128), real(4096, 32)
PLACES = whole(*SHAPE, high=512)
STEP, ZERO = np.float32(0.02), np.uint8(128)
Q, Q_WEIGHTS, Q_OUT = (STEP, ZERO), (STEP, np.int8(0)), (np.float32(2), ZERO)
SAME, HALVE = {"pads": [1] * 4}, {"kernel_shape": [3, 3], "strides": [2, 2]}
DOUBLE = {"strides": [2, 2], **SAME}
CORNERS = np.float32([[i % 20, i % 17, 25 + i % 30, 25 + i % 23] for i in range(100)])
RAMP = [i / 32 for i in range(32)]
LIST, WORDS = Fed([noise(64, 768) + i for i in range(8)]), texts("word{}")
VOCABULARY = [f"word{i}" for i in range(1000)]
CLASSES = {"classlabels_ints": range(3), "outputs": 2}
BRANCH = parser.parse_graph("branch () => (bool y) { y = Not(x0) }")
SCAN_BODY = parser.parse_graph(
    "body (float[768] h, float[768] x) => (float[768] sum, float[768] y)"
    "{ sum = Add(h, x) y = Tanh(sum) }"
)
LOOP_BODY = parser.parse_graph(
    "body (int64 i, bool go, float[768] h) => (bool again, float[768] next, float[768] y)"
    "{ again = Identity(go) next = Tanh(h) y = Add(h, next) }"
)

TABLE = [
    # Elementwise
    case("Abs Neg Sign Ceil Floor Round Exp Erf Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan", X),
    case("Asinh Atanh Relu LeakyRelu Elu Celu Selu Gelu Sigmoid HardSigmoid Softplus", X),
    case("Softsign Shrink ThresholdedRelu IsNaN IsInf Identity Dropout", X),
    case("Log Sqrt Reciprocal Acosh", POSITIVE),
    case("Abs Neg", I64),
    case("Exp Sqrt Tanh", POSITIVE._replace(dtype="float64")),
    case("Add Sub Mul Div Min Max Sum Mean Equal Less Greater", X, POSITIVE),
    case("LessOrEqual GreaterOrEqual", X, POSITIVE),
    case("Add Mul PRelu", X, ROW, note="by a row"),
    case("Add Mul", F64, F64),
    case("Add Mul", F16, F16),
    case("Add Mul Div Mod Max Equal Less BitwiseAnd BitwiseOr BitwiseXor", I64, I64),
    case("Add Mul Equal", I32, I32),
    case("Add", I64, np.int64(1), note="a scalar"),
    case("Pow", POSITIVE, X),
    *(case("Pow", POSITIVE, np.float32(e), note=f"to {e}") for e in (2, 3, 0.5, 1.5)),
    case("BitwiseNot", I32),
    case("BitShift", U8, np.uint8(2), direction="RIGHT"),
    case("And Or Xor", MASK, MASK),
    case("Not", MASK),
    case("Where", MASK, X, X),
    case("Where", MASK, I64, I64, note="of int64"),
    case("Clip", X, np.float32(0), np.float32(0.5)),
    case("Clip", I64, np.int64(10), np.int64(50)),
    *(case("Cast", x, to=TensorProto.FLOAT, note="to float32") for x in (U8, I64, MASK, F16, F64)),
    case("Cast", POSITIVE, to=TensorProto.INT64, note="to int64"),
    case("Cast", X, to=TensorProto.FLOAT16, note="to float16"),
    case("Cast", I64, to=TensorProto.INT32, note="to int32"),
    case("BitCast", X, to=TensorProto.INT32, opset=26),
    # Along axes
    *(
        row
        for axis, note in enumerate(["axis 0", "axis 1"])
        for row in (
            case("ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1", X, [axis], note=note),
            case("ReduceL2 ReduceSumSquare ReduceLogSumExp", X, [axis], note=note),
            case("ReduceProd ReduceLogSum", NEAR_ONE, [axis], note=note),
            case("ReduceSum", I64, [axis], note=note),
            case("ArgMax ArgMin Softmax LogSoftmax Hardmax", X, axis=axis, note=note),
            case("LpNormalization", X, axis=axis, note=note),
            case("CumSum", X, np.int64(axis), note=note),
            case("CumSum", I64, np.int64(axis), note=note),
            case("CumProd", NEAR_ONE, np.int64(axis), note=note, opset=26),
            case("Concat", X, X, axis=axis, note=note),
            case("Split", X, axis=axis, num_outputs=2, outputs=2, note=note),
            case("Gather", X, whole(512, high=512), axis=axis, note=note),
            case("GatherElements", X, PLACES, axis=axis, note=note),
            case("ScatterElements", X, PLACES, X, axis=axis, reduction="add", note=note),
        )
    ),
    case("TopK", real(8, 32000), [50], outputs=2),
    case("LayerNormalization", X, ROW, ROW),
    case("RMSNormalization SimplifiedLayerNormalization", X, ROW),
    case("BatchNormalization", MAP, weight(64), weight(64), weight(64), scales(64)),
    case("InstanceNormalization", MAP, weight(64), weight(64)),
    case("MeanVarianceNormalization", MAP),
    case("LRN", MAP, size=5),
    # Moving elements
    case("Transpose Flatten Squeeze Shape Size", MAP),
    case("Transpose", HEADS, perm=[0, 2, 1, 3], note="heads"),
    case("Transpose", BYTE_PHOTO, perm=[0, 2, 3, 1]),
    case("Reshape", X, [768, 512]),
    case("Unsqueeze", X, [0]),
    case("Slice", X, [0], [384], [1]),
    case("Slice", MAP, [0, 0], [56, 56], [2, 3], [2, 2], note="strided"),
    case("Expand", real(512, 1), list(SHAPE)),
    case("Tile", real(128, 192), [4, 4]),
    *(case("Pad", MAP, [0, 0, 1, 1] * 2, mode=m, note=m) for m in ("constant", "reflect", "edge")),
    case("DepthToSpace SpaceToDepth", MAP, blocksize=2),
    case("Trilu EyeLike", X),
    case("GatherND", X, whole(4096, 2, high=512)),
    case("ScatterND", X, np.arange(0, 512, 2)[:, None], real(256, 768)),
    case("Scatter", X, np.arange(512).repeat(8).reshape(512, 8), real(512, 8), axis=1, opset=10),
    case("TensorScatter", HEADS, real(1, 12, 1, 64), [7], opset=24),
    case("ReverseSequence", real(128, 8, 384), whole(8, low=1, high=128)),
    case("Compress", X, whole(512, dtype="bool", high=2), axis=0),
    case("NonZero", MASK),
    case("Unique", whole(32768, high=1000), outputs=4),
    case("OneHot", whole(512), np.int64(768), floats(0, 1)),
    case("Range", np.int64(0), whole(low=100000, high=100001), np.int64(1)),
    case("ConstantOfShape", whole(2, low=600, high=601)),
    case("RandomNormalLike RandomUniformLike", X, compared=False, opset=21),
    case("RandomNormal RandomUniform", shape=SHAPE, compared=False, opset=21),
    case("Multinomial", real(8, 32000), compared=False, opset=21),
    # Products and layers
    case("MatMul", TOKENS, weight(768, 768)),
    case("MatMul", HEADS, real(1, 12, 64, 128), note="batched"),
    *(case("MatMul", real(256, 256, dtype=t), real(256, 256, dtype=t)) for t in ("f8", "f2")),
    case("MatMul", whole(128, 128), whole(128, 128)),
    case("Gemm", real(128, 768), weight(768, 768), ROW, transB=1),
    case("Einsum", HEADS, HEADS, equation="bhid,bhjd->bhij"),
    case("Det", real(1024, 4, 4)),
    case("Attention", HEADS, HEADS, HEADS),
    case("RotaryEmbedding", HEADS, weight(128, 32), weight(128, 32), whole(1, 128)),
    *(
        case(name, STEPS, weight(1, n, 128), weight(1, n, 128), hidden_size=128)
        for name, n in (("RNN", 128), ("GRU", 384), ("LSTM", 512))
    ),
    # Images
    case("Conv", MAP, weight(64, 64, 3, 3), **SAME),
    case("Conv", MAP, weight(64, 1, 3, 3), group=64, note="depthwise", **SAME),
    case("ConvTranspose", MAP, weight(64, 32, 4, 4), **DOUBLE),
    case("ConvTranspose", MAP, weight(64, 16, 4, 4), group=4, note="grouped", **DOUBLE),
    case("ConvTranspose", MAP, weight(64, 1, 4, 4), group=64, note="depthwise", **DOUBLE),
    case("DeformConv", real(1, 64, 28, 28), weight(64, 64, 3, 3), real(1, 18, 28, 28), **SAME),
    case("MaxPool AveragePool LpPool", MAP, **HALVE),
    case("MaxPool", BYTE_MAP, **HALVE),
    case("GlobalAveragePool GlobalMaxPool GlobalLpPool", MAP, opset=21),
    case("MaxUnpool", MAP, 4 * np.arange(64 * 56 * 56).reshape(MAP.shape), **HALVE),
    case("Col2Im", real(1, 144, 54 * 54), [56, 56], [3, 3]),
    *(
        row
        for mode in ("nearest", "linear", "cubic")
        for row in (
            case("Resize", MAP, None, floats(1, 1, 2, 2), mode=mode, note=f"{mode}, up"),
            case("Resize", PHOTO, None, None, [1, 3, 224, 224], mode=mode, note=f"{mode}, down"),
            case("GridSample", MAP, GRID, mode=mode, note=mode),
            case("GridSample", PHOTO, real(1, 224, 224, 2), mode=mode, note=f"{mode}, 3 channels"),
        )
    ),
    *(
        row
        for mode in ("nearest", "linear")
        for row in (
            case("Resize", BYTE_MAP, None, floats(1, 1, 2, 2), mode=mode, note=f"{mode}, up"),
            case("Resize", BYTE_PHOTO, None, None, [1, 3, 224, 224], mode=mode, note=mode),
        )
    ),
    case("Upsample", MAP, floats(1, 1, 2, 2), opset=9),
    case("AffineGrid", real(4, 2, 3), [4, 3, 128, 128]),
    case("RoiAlign", MAP, CORNERS, [0] * 100, output_height=7, output_width=7, opset=21),
    case("MaxRoiPool", MAP, np.pad(CORNERS, [(0, 0), (1, 0)]), pooled_shape=[7, 7], opset=21),
    case("NonMaxSuppression", real(1, 2000, 4), real(1, 4, 2000), [100], floats(0.5)),
    # Signals
    case("DFT", real(128, 512, 1)),
    case("STFT", real(1, 48000, 1), np.int64(160), weight(400)),
    case("HannWindow HammingWindow BlackmanWindow", whole(low=4096, high=4097)),
    case("MelWeightMatrix", whole(low=80, high=81), *np.int64([512, 16000]), *floats(0, 8000)),
    # Control flow and containers
    case("If", whole(dtype="bool", high=2), then_branch=BRANCH, else_branch=BRANCH),
    case("Loop", np.int64(128), np.True_, real(768), body=LOOP_BODY, outputs=2),
    case("Scan", real(768), real(128, 768), body=SCAN_BODY, num_scan_inputs=1, outputs=2),
    case("Optional OptionalGetElement OptionalHasElement", X),
    case("SequenceEmpty"),
    case("SequenceConstruct", X, X),
    case("SplitToSequence", X, np.int64(64)),
    case("SequenceLength SequenceErase", LIST),
    case("SequenceAt", LIST, np.int64(3)),
    case("SequenceInsert", LIST, real(64, 768)),
    case("ConcatFromSequence", LIST, axis=0),
    # Text
    case("StringConcat", WORDS, WORDS),
    case("StringSplit", texts("a text of {} words or so"), outputs=2),
    case("StringNormalizer", WORDS, case_change_action="UPPER", stopwords=["word1"], locale="C"),
    case("RegexFullMatch", texts("user{}@example.org"), pattern=r"[\w.]+@\w+\.(com|org)"),
    case(
        "TfIdfVectorizer",
        whole(64, 256, high=1000),
        mode="TF",
        min_gram_length=1,
        max_gram_length=2,
        max_skip_count=0,
        ngram_counts=[0, 1000],
        ngram_indexes=range(1500),
        pool_int64s=[*range(1000), *range(1000)],
    ),
    # Quantized
    case("QuantizeLinear", X, *Q),
    case("DequantizeLinear", U8, *Q),
    *(
        row
        for axis, size in enumerate(SHAPE)
        for levels in [(scales(size), codes(size, dtype="uint8"))]
        for row in (
            case("QuantizeLinear", X, *levels, axis=axis, note=f"axis {axis}"),
            case("DequantizeLinear", U8, *levels, axis=axis, note=f"axis {axis}"),
        )
    ),
    case("DynamicQuantizeLinear", X, outputs=3),
    case("MatMulInteger", U8, codes(768, 256), ZERO),
    case("QLinearMatMul", U8, *Q, codes(768, 256), *Q_WEIGHTS, *Q_OUT),
    case("ConvInteger", BYTE_MAP, codes(64, 64, 3, 3, dtype="uint8"), ZERO),
    case("QLinearConv", BYTE_MAP, *Q, codes(64, 64, 3, 3), *Q_WEIGHTS, *Q_OUT),
    # Classical models
    case(ML + "Binarizer", FEATURES),
    case(ML + "Normalizer", FEATURES, norm="L2"),
    case(ML + "Scaler", FEATURES, offset=RAMP, scale=RAMP),
    case(ML + "Imputer", FEATURES, imputed_value_floats=RAMP),
    case(ML + "ArrayFeatureExtractor", FEATURES, [1, 5, 8, 13]),
    case(ML + "FeatureVectorizer", FEATURES, FEATURES, inputdimensions=[32, 32]),
    case(ML + "OneHotEncoder", whole(4096), cats_int64s=range(100)),
    case(ML + "LabelEncoder", whole(32768), keys_int64s=range(100), values_int64s=range(100)),
    case(ML + "LinearRegressor", FEATURES, coefficients=RAMP, intercepts=[0.5]),
    case(
        ML + "LinearClassifier",
        FEATURES,
        coefficients=numbers(96),
        intercepts=numbers(3),
        post_transform="SOFTMAX",
        **CLASSES,
    ),
    *(
        case(
            ML + "SVMClassifier",
            real(1000, 32),
            vectors_per_class=[100] * 3,
            rho=numbers(3),
            **machine(kernel, 2),
            **CLASSES,
        )
        for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")
    ),
    case(ML + "SVMRegressor", real(1000, 32), n_supports=300, rho=[0.5], **machine("RBF", 1)),
    case(
        ML + "TreeEnsembleClassifier",
        FEATURES,
        classlabels_int64s=range(3),
        outputs=2,
        **forest("class"),
    ),
    case(ML + "TreeEnsembleRegressor", FEATURES, n_targets=3, **forest("target")),
    case(ML + "TreeEnsemble", FEATURES, n_targets=1, **ensemble()),
    case(ML + "CategoryMapper", WORDS, cats_strings=VOCABULARY, cats_int64s=range(1000)),
    case(ML + "ZipMap", real(1000, 10), classlabels_int64s=range(10)),
    case(ML + "CastMap", Fed(dict(enumerate(numbers(1000))))),
    case(
        ML + "DictVectorizer",
        Fed(dict.fromkeys(VOCABULARY[::4], 0.5)),
        string_vocabulary=VOCABULARY,
    ),
]
