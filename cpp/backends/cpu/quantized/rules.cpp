// Turns the spellings of 8-bit products into integer nodes, and lets those take in what follows
// them. Activations are unsigned throughout: signed ones are flipped, and flips cancel.

#include <algorithm>
#include <cmath>
#include <optional>

#include "backends/cpu/conv/image_window.h"
#include "backends/cpu/microkernels/conversions.h"
#include "backends/cpu/quantized/affine.h"
#include "backends/cpu/quantized/integer_gemm.h"
#include "base/tensor/convert.h"
#include "ops/core/call.h"

namespace graphkiln::cpu {
namespace {

using enum IntegerGemm::Input;

// Up to these depths, no sum of products of two bytes leaves an int32, or a float's whole numbers.
constexpr int64_t kExactIntegerDepth = 32768, kExactFloatDepth = 256;
// Narrower groups would leave most of each word and vector empty.
constexpr int64_t kLeastGroupChannels = 8;

Value* flipped(Builder& b, Value* x) {
  if (x->producer != nullptr && x->producer->type == "graphkiln.Flip") return x->producer->input(0);
  return b.op("graphkiln.Flip", {x});
}

Value* as_unsigned(Builder& b, Value* x) {
  return x->fact.dtype == DType::Int8 ? flipped(b, x) : x;
}

// The zero point that goes with `as_unsigned(x)`.
Value* unsigned_zero(Builder& b, const Value* x, Value* zero) {
  if (!is_known(zero)) return as_unsigned(b, zero);
  const int64_t point = (zero != nullptr ? zero->constant().to_int() : 0) +
                        (x->fact.dtype == DType::Int8 ? kSignBit : 0);
  return b.constant(Tensor::scalar(static_cast<uint8_t>(point)));
}

Value* quantize_unsigned(Builder& b, const Match& m) {
  const Value* y = b.node.output();
  if (y->fact.dtype != DType::Int8 || !affine_of(b.node)) return nullptr;
  return flipped(b, b.op("QuantizeLinear", {m["x"], m["scale"], unsigned_zero(b, y, m["zero"])}));
}

Value* dequantize_unsigned(Builder& b, const Match& m) {
  if (m["x"]->fact.dtype != DType::UInt8 || !affine_of(b.node)) return nullptr;
  return b.op("DequantizeLinear", {m["x"], m["scale"], unsigned_zero(b, b.in(0), m["zero"])});
}

Value* pool_unsigned(Builder& b, const Match& m) {
  if (m["x"]->fact.dtype != DType::UInt8) return nullptr;
  return flipped(b, b.op("MaxPool", {m["x"]}, b.attributes));
}

// The largest byte stands for the largest number.
Value* pool_bytes(Builder& b, const Match& m) {
  const auto before = affine_of(m.node("real"));
  const auto after = affine_of(b.node);
  if (!before || before != after || m["x"]->fact.dtype != b.node.output()->fact.dtype)
    return nullptr;
  return b.op("MaxPool", {m["x"]}, m.node("pool").attributes);
}

Value* keep_bytes(Builder& b, const Match& m) {
  const auto before = affine_of(m.node("real"));
  const bool returns = before && before == affine_of(b.node) && std::isfinite(before->scale * 255);
  return returns && m["x"]->fact.dtype == b.node.output()->fact.dtype ? m["x"] : nullptr;
}

// Each part is brought to the result's scale, so that only bytes are joined.
Value* concatenate_bytes(Builder& b, const Match& m) {
  const Node* concat = m["x"]->producer;
  const auto is_dequantized = [](const Value* part) {
    return part->producer != nullptr && part->producer->type == "DequantizeLinear";
  };
  if (concat == nullptr || concat->type != "Concat" || concat->attributes.has(kReserved) ||
      m["x"]->uses() != 1 || !affine_of(b.node) ||
      !std::ranges::all_of(concat->inputs, is_dequantized)) {
    return nullptr;
  }
  Values parts = concat->inputs;
  for (Value*& part : parts)
    part = b.op("QuantizeLinear", {part, m["scale"], m["zero"]}, b.attributes);
  return b.op("Concat", parts, concat->attributes);
}

// The product at the builder's node, of `x` and `w` less their zero points.
std::optional<IntegerGemmDraft> integer_node(Builder& b, const Match& m) {
  const bool conv = b.node.type.starts_with("Conv");
  const Tensor& weights = m["w"]->constant();
  if (!is_bytes(m["x"]) || !is_bytes(m["w"]) || !is_single(m["x_zero"]) || !is_known(m["w_zero"]) ||
      weights.count() == 0 ||
      (conv ? weights.rank() < 3 || weights.rank() > 5 : weights.rank() != 2)) {
    return std::nullopt;
  }
  const int64_t columns = weights.shape[conv ? 0 : 1];
  const int64_t groups = conv ? b.attributes.integer("group", 1) : 1;
  const Ints zeros = m["w_zero"] != nullptr ? m["w_zero"]->constant().to_ints() : Ints{0};
  if (groups < 1 || columns % groups != 0 ||
      (groups > 1 && weights.shape[1] < kLeastGroupChannels &&
       !is_depthwise(weights.shape, groups)) ||
      (zeros.size() != 1 && std::ssize(zeros) != columns) ||
      (is_depthwise(weights.shape, groups) && !has_exact_float_sums(weights, zeros))) {
    return std::nullopt;
  }
  return IntegerGemmDraft(b, as_unsigned(b, m["x"]), unsigned_zero(b, m["x"], m["x_zero"]), weights,
                          zeros);
}

Value* lower_integers(Builder& b, const Match& m) {
  const auto node = integer_node(b, m);
  return node ? node->build(b) : nullptr;
}

// For narrow groups, whose sums are short enough to be exact in float32.
Value* convolve_as_floats(Builder& b, const Match& m) {
  const Attributes& conv = m.node("conv").attributes;
  const Shape& shape = m["w"]->constant().shape;
  if (conv.integer("group", 1) == 1 || shape.empty() || !is_single(m["x_zero"]) ||
      count_of(std::span(shape).subspan(1)) > kExactFloatDepth || !m.is_closed()) {
    return nullptr;
  }
  // Only a run could tell one zero point from one for each filter.
  if (m["w_zero"] != nullptr && !m["w_zero"]->fact.concrete_shape()) return nullptr;
  const auto centred = [&](Value* values, Value* zero) {
    const Tensor one = Tensor::scalar(1.0F);
    Value* ones = b.constant(is_single(zero) ? one : one.gathered({{shape[0]}, {0}}));
    return b.op("DequantizeLinear", {values, ones, zero}, {{"axis", int64_t{0}}});
  };
  Value* x = centred(m["x"], m["x_zero"]);
  Value* sums = b.op("Conv", {x, centred(m["w"], m["w_zero"])}, conv);
  if (m["offsets"] == nullptr) return b.cast(sums, b.node.output()->fact.dtype);
  const Tensor& offsets = m["offsets"]->constant();
  const Tensor reals = converted(offsets, DType::Float32);
  return identical(converted(reals, offsets.dtype), offsets)
             ? b.op("Add", {sums, b.constant(reals)})
             : nullptr;
}

Value* convolve_to_floats(Builder& b, const Match& m) {
  return is_float(b.node.output()) ? convolve_as_floats(b, m) : nullptr;
}

// The numbers of a constant, each times `factor`.
Value* scaled(Builder& b, const Value* constant, double factor) {
  std::vector<float> numbers;
  for (const double number : constant->constant().to_doubles())
    numbers.push_back(static_cast<float>(number * factor));
  return b.constant(Tensor::of(numbers));
}

Value* lower_dequantized(Builder& b, const Match& m) {
  const auto input = affine_of(m.node("left"));
  const Tensor& weights = m["w"]->constant();
  const Attributes& spread = m.node("right").attributes;
  const size_t axis = b.node.type == "Conv" ? 0 : 1;
  if (!input || !is_float(m["w_scale"]) || !is_float(m["right"]) || weights.rank() < 2 ||
      weights.count() > weights.shape[axis] * kExactIntegerDepth) {
    return nullptr;
  }
  if (!is_single(m["w_scale"]) &&
      (spread.integer("block_size", 0) != 0 ||
       normalize_axis(spread.integer("axis", 1), weights.rank()) != axis)) {
    return nullptr;
  }
  if (m["bias"] != nullptr && m["bias"]->fact.shape != Dims{weights.shape[axis]}) return nullptr;
  auto node = integer_node(b, m);
  if (!node) return nullptr;
  node->result = DType::Float32;
  node->inputs[kScales] = scaled(b, m["w_scale"], input->scale);
  node->inputs[kBias] = m["bias"];
  return node->build(b);
}

// The integer node behind a value of this type that has no other use.
std::optional<IntegerGemmDraft> source_of(const Value* value, DType dtype) {
  const Node* node = value->producer;
  if (node == nullptr || node->type != IntegerGemm::kType || value->uses() != 1 ||
      value->fact.dtype != dtype) {
    return std::nullopt;
  }
  return IntegerGemmDraft(*node);
}

// The same for the match's `y`, if its `operand` has one number, or one for each column.
std::optional<IntegerGemmDraft> source_by_column(const Match& m, DType dtype) {
  auto node = source_of(m["y"], dtype);
  const auto& whole = m["y"]->fact.shape;
  const auto& part = m["operand"]->fact.shape;
  if (!node || !whole || !part || part->size() > whole->size()) return std::nullopt;
  const size_t from_end = node->is_conv() ? whole->size() - 1 : 1;
  for (size_t axis = 0; axis < part->size(); ++axis) {
    const Dim& dim = (*part)[axis];
    if (dim != 1 && (part->size() - axis != from_end || dim != node->columns()))
      return std::nullopt;
  }
  return node;
}

Value* absorb_offsets(Builder& b, const Match& m) {
  auto node = source_by_column(m, DType::Int32);
  if (!node) return nullptr;
  Value*& offsets = node->inputs[kOffsets];
  if (offsets != nullptr) return nullptr;
  offsets = m["operand"];
  return node->build(b);
}

Value* absorb_cast(Builder& b, const Match& m) {
  auto node = source_of(m["y"], DType::Int32);
  if (!node || !is_float(b.node.output())) return nullptr;
  node->result = DType::Float32;
  return node->build(b);
}

template <IntegerGemm::Input input>
Value* absorb_operand(Builder& b, const Match& m) {
  auto node = source_by_column(m, DType::Float32);
  if (!node || node->inputs[input] != nullptr || node->inputs[kBias] != nullptr) return nullptr;
  node->inputs[input] = m["operand"];
  return node->build(b);
}

// What a QuantizeLinear to unsigned bytes reads, with any Relu or Clip taken into its bounds.
struct QuantizedValue {
  Value* real;
  float scale;
  Quantization steps;
};

std::optional<QuantizedValue> quantization_of(const Node& node) {
  const auto affine = affine_of(node);
  if (!affine || node.output()->fact.dtype != DType::UInt8) return std::nullopt;
  QuantizedValue result{node.inputs[0], affine->scale, {affine->zero}};
  const Node* clip = result.real->producer;
  if (clip == nullptr || (clip->type != "Relu" && clip->type != "Clip")) return result;
  if (result.real->uses() != 1 || clip->attributes.has(kReserved)) return std::nullopt;
  std::array<float, 2> bounds{clip->type == "Relu" ? 0 : -INFINITY, INFINITY};
  for (size_t side = 0; side < 2; ++side) {
    const Value* bound = clip->input(side + 1);
    if (!is_known(bound) || !is_single(bound)) return std::nullopt;
    if (bound != nullptr) bounds.at(side) = *bound->constant().as<float>();
  }
  if (!(bounds[0] <= bounds[1])) return std::nullopt;
  const auto steps = [&, all = result.steps](float bound) {
    return std::clamp(bound / result.scale, all.low, all.high);
  };
  result.steps = {affine->zero, steps(bounds[0]), steps(bounds[1])};
  result.real = clip->inputs[0];
  return result;
}

Value* absorb_quantization(Builder& b, const Match&) {
  const auto quantization = quantization_of(b.node);
  auto node = quantization ? source_of(quantization->real, DType::Float32) : std::nullopt;
  if (!node || !is_known(node->inputs[kScales]) || !is_known(node->inputs[kBias])) return nullptr;
  for (const auto input : {kScales, kBias}) {
    Value*& operand = node->inputs[input];
    if (operand == nullptr) operand = b.scalar(input == kScales ? 1 : 0, quantization->real);
    operand = scaled(b, operand, 1.0 / quantization->scale);
  }
  node->result = DType::UInt8;
  node->requantization.own = quantization->steps;
  return node->build(b);
}

const Pattern kResidualSum(
    "Add(a:DequantizeLinear(y, y_scale, y_zero?), b:DequantizeLinear(other, scale, zero?))");

Value* absorb_residual(Builder& b, const Match&) {
  const auto sum = quantization_of(b.node);
  if (!sum || sum->real->uses() != 1) return nullptr;
  Value* result = nullptr;
  kResidualSum.match(sum->real, [&](const Match& m) {
    auto node = source_of(m["y"], DType::UInt8);
    const auto own = affine_of(m.node("a"));
    const auto other = affine_of(m.node("b"));
    if (!node || node->inputs[kResidual] != nullptr || !own || !other || m["a"]->uses() != 1 ||
        m["other"]->fact.dtype != DType::UInt8 || !m["y"]->fact.shape ||
        m["y"]->fact.shape != m["other"]->fact.shape) {
      return false;
    }
    const float own_factor = own->scale / sum->scale;
    const float factor = other->scale / sum->scale;
    const auto offset =
        static_cast<float>(-double{own_factor} * own->zero - double{factor} * other->zero);
    node->inputs[kResidual] = m["other"];
    node->requantization = {node->requantization.own, sum->steps, own_factor, factor, offset};
    result = node->build(b);
    return true;
  });
  return result;
}

// Weights that were left quantized for an integer product, and did not become one.
Value* fold_dequantization(Builder& b, const Match& m) {
  if (!is_known(m["zero"])) return nullptr;
  Inference rule(b.node);
  rule.run();
  return b.constant(evaluate(rule).at(0));
}

const std::string kQuantize = "QuantizeLinear(x, scale, zero?)";
const std::string kIntegerConv = "conv:ConvInteger(x, $w, x_zero?, w_zero?)";
const std::string kOperands =
    "left:DequantizeLinear(x, x_scale, x_zero?), right:DequantizeLinear($w, $w_scale, w_zero?)";

const Registration registered(
    {.nodes = {lowered<IntegerGemm>({3, kMany})},
     .region_rules =
         {
             {"quantize-unsigned", {kQuantize}, quantize_unsigned, 3},
             {"dequantize-unsigned",
              {"DequantizeLinear(graphkiln.Flip(x), scale, zero?)"},
              dequantize_unsigned},
             {"pool-unsigned", {"MaxPool(graphkiln.Flip(x))"}, pool_unsigned},
             {"pool-levels",
              {"QuantizeLinear(pool:MaxPool(real:DequantizeLinear(x, a, b?)), scale, zero?)"},
              pool_bytes,
              2},
             {"keep-levels",
              {"QuantizeLinear(real:DequantizeLinear(x, a, b?), scale, zero?)"},
              keep_bytes,
              2},
             {"concat-levels", {kQuantize}, concatenate_bytes},
             {"integer-product",
              {"MatMulInteger(x, $w, x_zero?, w_zero?)", kIntegerConv},
              lower_integers},
             {"dequantized-product",
              {"MatMul(" + kOperands + ")", "Conv(" + kOperands + ", bias?)"},
              lower_dequantized},
             {"integer-conv-to-floats",
              {"Cast(" + kIntegerConv + ")", "Cast(Add(" + kIntegerConv + ", $offsets))"},
              convolve_to_floats,
              1},
             {"integer-offsets", {"Add(y, $operand)"}, absorb_offsets},
             {"integer-cast", {"Cast(y)"}, absorb_cast},
             {"integer-scales", {"Mul(y, operand)"}, absorb_operand<kScales>},
             {"integer-bias", {"Add(y, $operand)"}, absorb_operand<kBias>},
             {"integer-levels", {kQuantize}, absorb_quantization, 1},
             {"integer-residual", {kQuantize}, absorb_residual},
         },
     .node_rules = {
         {"integer-conv-as-floats", {kIntegerConv}, convolve_as_floats},
         {"dequantize-weights", {"DequantizeLinear($w, $scale, zero?)"}, fold_dequantization},
     }});

}  // namespace
}  // namespace graphkiln::cpu
