#include "onnx/upgrade.h"

#include <algorithm>
#include <array>

#include "onnx/upgrade_math.h"
#include "onnx/upgrade_spatial.h"
#include "ops/core/builder.h"
#include "ops/core/op.h"

namespace graphkiln {
namespace {

// An attribute that became an input in opset `version`. A trailing * matches any ending.
struct Move {
  std::string_view type;
  int version;
  std::string_view attribute;
  size_t input;
};

constexpr auto kMoves = std::to_array<Move>({
    {"Clip", 11, "min", 1},
    {"Clip", 11, "max", 2},
    {"DFT", 20, "axis", 2},
    {"Dropout", 12, "ratio", 1},
    {"Pad", 2, "paddings", 1},
    {"Pad", 11, "pads", 1},
    {"Pad", 11, "value", 2},
    {"Reduce*", 18, "axes", 1},
    {"Reshape", 5, "shape", 1},
    {"Slice", 10, "starts", 1},
    {"Slice", 10, "ends", 2},
    {"Slice", 10, "axes", 3},
    {"Split", 13, "split", 1},
    {"Squeeze", 13, "axes", 1},
    {"TopK", 10, "k", 1},
    {"Unsqueeze", 13, "axes", 1},
    {"Upsample", 9, "scales", 1},
});

bool matches(std::string_view pattern, std::string_view type) {
  return pattern.ends_with('*') ? type.starts_with(pattern.substr(0, pattern.size() - 1))
                                : type == pattern;
}

Value* as_input(Builder& b, std::string_view name) {
  const Attribute& attribute = *b.attributes.find(name);
  if (const auto* real = std::get_if<float>(&attribute)) return b.scalar(*real, b.in(0));
  if (const auto* integer = std::get_if<int64_t>(&attribute)) return b.ints({*integer});
  if (const auto* reals = std::get_if<std::vector<float>>(&attribute)) {
    return b.constant(Tensor::of(*reals));
  }
  return b.ints(b.attributes.get<Ints>(name));
}

// Before opset 13 these worked on the input flattened to a matrix.
void flatten_softmax(Builder& b) {
  Value* x = b.in(0);
  require(x != nullptr, "its input is missing");
  const int64_t axis = b.attributes.integer("axis", 1);
  if (axis == -1 || (x->fact.shape && axis + 1 == std::ssize(*x->fact.shape))) {
    return b.node.attributes.set("axis", int64_t{-1});
  }
  Value* rows = b.op(b.node.type, {b.op("Flatten", {x}, {{"axis", axis}})});
  b.replace(b.op("Reshape", {rows, b.op("Shape", {x})}, {{"allowzero", int64_t{1}}}));
}

void default_to_second_axis(Builder& b) {
  b.node.attributes.set("axis", b.attributes.integer("axis", 1));
}

// A change of meaning in opset `version`: `restate` edits an older node, or replaces it.
struct Change {
  std::string_view type;
  int version;
  void (*restate)(Builder&);
};

constexpr auto kChanges = std::to_array<Change>({
    {"BatchNormalization", 9, spell_out_batch_norm_per_element},
    {"BatchNormalization", 14, name_training_mode},
    {"Cast", 24, cast_infinity_to_nan},
    {"CastLike", 24, cast_infinity_to_nan},
    {"Concat", 4, default_to_second_axis},
    {"DFT", 20, default_to_first_signal_axis},
    {"Dropout", 10, give_mask_the_input_type},
    {"GridSample", 20, rename_grid_sample_modes},
    {"GroupNormalization", 21, spread_groups_over_channels},
    {"HammingWindow", 29, name_hamming_coefficients},
    {"Hardmax", 13, flatten_softmax},
    {"LogSoftmax", 13, flatten_softmax},
    {"MeanVarianceNormalization", 9, spell_out_experimental_settings},
    {"OneHot", 11, ignore_negative_classes},
    {"Resize", 11, resize_asymmetrically},
    {"RoiAlign", 16, align_regions_unshifted},
    {"Softmax", 13, flatten_softmax},
});

// Operators that we leave out on purpose, and what to do instead. docs/operators.md lists them.
struct Refused {
  std::string_view type, reason;
};

constexpr std::string_view kGenerates =
    "this operator generates tokens inside the graph; export the encoder and decoder alone, and "
    "run the decoder in a session";
constexpr std::string_view kPacksSequences =
    "this operator is for a server's packed batches; build the model without paged attention";

constexpr auto kRefused = std::to_array<Refused>({
    {"ImageDecoder", "Graphkiln holds no image codecs; decode images before the run"},
    {"ai.onnx.preview.training.*",
     "this operator is for training, and Graphkiln only runs inference"},
    {"com.microsoft.nchwc.*",
     "ONNX Runtime's optimizer wrote this for one processor's memory layout; load the original "
     "model, or one saved at ORT_ENABLE_EXTENDED"},
    {"com.microsoft.BeamSearch", kGenerates},
    {"com.microsoft.BifurcationDetector", kGenerates},
    {"com.microsoft.GreedySearch", kGenerates},
    {"com.microsoft.Sampling", kGenerates},
    {"com.microsoft.WhisperBeamSearch", kGenerates},
    {"com.microsoft.VarlenCausalConvWithState", kPacksSequences},
    {"com.microsoft.VarlenNGramHashMapping", kPacksSequences},
    {"com.microsoft.AttnLSTM",
     "this fused decoder is not supported; export its steps as a Loop or Scan"},
    {"com.microsoft.GatherPacked",
     "this goes with MatMulPacked, which ONNX Runtime's CPU lacks too; build the model with "
     "GatherBlockQuantized and MatMulNBits"},
    {"com.microsoft.MatMulFpQ4",
     "its weights are in ONNX Runtime's private packing; quantize the model to MatMulNBits"},
    {"com.microsoft.MaxpoolWithMask",
     "ONNX Runtime marks this as internal; mask with Where ahead of a MaxPool"},
    {"com.microsoft.SparseToDenseMatMul",
     "Graphkiln has no sparse values; use MatMul, whose weights may be a sparse initializer"},
    {"com.microsoft.WordConvEmbedding",
     "this fused embedding is not supported; export it as Gather, Conv, Tanh and ReduceMax"},
});

}  // namespace

void check_supported(std::string_view type, int64_t version) {
  const Op* op = type.starts_with("graphkiln.") ? nullptr : find_op(type);
  for (const Refused& refused : kRefused) {
    if (op == nullptr && matches(refused.type, type)) unsupported(refused.reason);
  }
  if (op == nullptr) unsupported("this operator is not supported");
  if (version < op->since)
    unsupported("opset ", version, " is older than ", op->since, ", the first that is supported");
}

bool became_input(std::string_view type, std::string_view attribute) {
  if (attribute == "paddings") return false;  // it was first renamed
  return std::ranges::any_of(kMoves, [&](const Move& move) {
    return matches(move.type, type) && move.attribute == attribute;
  });
}

Values upgrade(Graph& graph, Node& node, int64_t version) {
  // Another domain counts its own versions, and gives its own meaning to attributes.
  if (node.type.find('.') != std::string::npos) return elaborate(graph, node);
  Builder builder(graph, node);
  if (node.type == "ReduceSum" && node.attributes.has("communicator")) {
    builder.replace(builder.op("AllReduceSum", {builder.in(0)}));  // InfiniTensor's spelling
    return builder.results();
  }
  for (const Move& move : kMoves) {
    if (version >= move.version || !matches(move.type, node.type)) continue;
    if (!node.attributes.has(move.attribute)) continue;
    graph.set_input(node, move.input, as_input(builder, move.attribute));
    node.attributes.erase(move.attribute);
  }
  if (version < 7) align_second_operand(builder);
  for (const Change& change : kChanges) {
    if (version >= change.version || change.type != node.type) continue;
    change.restate(builder);
    if (builder.results() != node.outputs) return builder.results();
  }
  return elaborate(graph, node);
}

}  // namespace graphkiln
