// Scales, shifts and padding that a convolution's weights and attributes can absorb.

#include <algorithm>
#include <cmath>

#include "optimizer/engine/rule.h"
#include "optimizer/rules/scaling.h"

namespace graphkiln {
namespace {

bool has_full_precision(const Value* value) {
  return value->fact.dtype == DType::Float32 || value->fact.dtype == DType::Float64;
}

bool is_finite(const Value* constant) {
  return std::ranges::all_of(constant->constant().to_doubles(),
                             [](double number) { return std::isfinite(number); });
}

Value* along_axis(Builder& b, Value* vector, size_t axis, size_t rank) {
  Ints shape(rank - axis, 1);
  shape[0] = -1;
  return b.op("Reshape", {vector, b.ints(shape)});
}

// In inference it is a scale and a shift per channel, which the rules below fold further.
Value* split_batch_norm(Builder& b, const Match& m) {
  Value* x = m["x"];
  if (b.attributes.flag("training_mode") || !has_full_precision(x) || !m.has_ranks())
    return nullptr;
  const size_t rank = Builder::shape(x).size();
  if (rank < 2 || !Builder::shape(x)[1].is_constant() || Builder::shape(m["scale"]).size() != 1)
    return nullptr;
  // An infinite scale would leave the difference of two infinities.
  const float padding = b.attributes.real("epsilon", 1e-5F);
  if (!is_finite(m["scale"]) ||
      std::ranges::count(m["variance"]->constant().to_doubles(), -padding) > 0)
    return nullptr;
  const auto given = [&](std::string_view name) { return b.cast(m[name], x->fact.dtype); };
  Value* epsilon = b.scalar(padding, x);
  Value* scale =
      b.op("Div", {given("scale"), b.op("Sqrt", {b.op("Add", {given("variance"), epsilon})})});
  Value* shift = b.op("Sub", {given("bias"), b.op("Mul", {given("mean"), scale})});
  return b.op("Add",
              {b.op("Mul", {x, along_axis(b, scale, 1, rank)}), along_axis(b, shift, 1, rank)});
}

// The matched constant as one number per output channel, or null if the fold does not apply.
Value* per_channel(Builder& b, const Match& m) {
  if (!m.is_closed() || !m.has_ranks() || !has_full_precision(m["w"])) return nullptr;
  if (m["bias"] != nullptr && !m["bias"]->constant()) return nullptr;
  const Dims& result = Builder::shape(m["conv"]);
  const Tensor& constant = m["c"]->constant();
  if (constant.rank() > result.size() || !result[1].is_constant()) return nullptr;
  for (size_t axis = 0; axis < constant.rank(); ++axis) {
    const bool channels = axis + result.size() - constant.rank() == 1;
    if (constant.shape[axis] != 1 && (!channels || result[1] != constant.shape[axis]))
      return nullptr;
  }
  if (!is_finite(m["c"])) return nullptr;
  return b.op("Expand",
              {b.constant(constant.reshaped({constant.count()})), b.ints({result[1].value()})});
}

Value* rebuilt(Builder& b, const Node& conv, Values inputs, const Attributes& attributes) {
  Value* result = b.op(conv.type, std::move(inputs), attributes);
  result->producer->origin = conv.origin;
  return result;
}

Value* absorb_scale(Builder& b, const Match& m) {
  const Node& conv = m.node("conv");
  const bool transposed = conv.type == "ConvTranspose";
  if (transposed && conv.attributes.integer("group", 1) != 1) return nullptr;
  Value* scale = per_channel(b, m);
  if (scale == nullptr) return nullptr;
  for (const Value* scaled : {m["w"], m["bias"]}) {
    if (scaled != nullptr && !can_absorb(scaled->constant(), m["c"]->constant())) return nullptr;
  }
  Value* weights =
      b.op("Mul", {m["w"], along_axis(b, scale, transposed ? 1 : 0, m["w"]->constant().rank())});
  Value* bias = m["bias"] != nullptr ? b.op("Mul", {m["bias"], scale}) : nullptr;
  return rebuilt(b, conv, {m["x"], weights, bias}, conv.attributes);
}

Value* absorb_shift(Builder& b, const Match& m) {
  Value* shift = per_channel(b, m);
  if (shift == nullptr) return nullptr;
  Value* bias = m["bias"] != nullptr ? b.op("Add", {m["bias"], shift}) : shift;
  return rebuilt(b, m.node("conv"), {m["x"], m["w"], bias}, m.node("conv").attributes);
}

Value* absorb_zero_padding(Builder& b, const Match& m) {
  const Value* fill = m["fill"];
  if (fill != nullptr && (!fill->constant() || fill->constant().to_double() != 0)) return nullptr;
  if (m.node("pad").attributes.text("mode", "constant") != "constant") return nullptr;
  const auto automatic = b.attributes.text("auto_pad", "NOTSET");
  if (automatic != "NOTSET" && (automatic != "VALID" || b.attributes.has("pads"))) return nullptr;
  const Ints added = m["pads"]->constant().to_ints();
  const size_t rank = m["w"]->fact.shape.value_or(Dims{}).size();
  if (rank < 3) return nullptr;
  Ints pads = b.attributes.ints("pads", Ints(2 * (rank - 2)));
  if (added.size() != 2 * rank || pads.size() != 2 * (rank - 2)) return nullptr;
  for (size_t i = 0; i < added.size(); ++i) {
    const size_t axis = i % rank;
    if (added[i] < 0 || added[i] > INT16_MAX || (axis < 2 && added[i] != 0)) return nullptr;
    if (axis < 2) continue;
    int64_t& pad = pads[i / rank * (rank - 2) + axis - 2];
    pad = checked_add(pad, added[i]);
  }
  Attributes attributes = b.attributes;
  attributes.erase("auto_pad");
  attributes.set("pads", pads);
  return rebuilt(b, b.node, {m["x"], m["w"], m["bias"]}, attributes);
}

const Simplifications registered{
    {"batch-norm", {"BatchNormalization(x, $scale, $bias, $mean, $variance)"}, split_batch_norm},
    {"conv-scale",
     {"Mul(conv:Conv(x, $w, bias?), $c)", "Mul(conv:ConvTranspose(x, $w, bias?), $c)"},
     absorb_scale},
    {"conv-shift",
     {"Add(conv:Conv(x, $w, bias?), $c)", "Add(conv:ConvTranspose(x, $w, bias?), $c)"},
     absorb_shift},
    {"conv-padding", {"Conv(pad:Pad(x, $pads, fill?), w, bias?)"}, absorb_zero_padding},
};

}  // namespace
}  // namespace graphkiln
