// Conversions between element types.

#include "base/convert.h"
#include "ops/builder.h"
#include "ops/call.h"
#include "ops/inference.h"

namespace graphkiln {
namespace {

constexpr int kCastable = Numbers | Bools | Strings;

DType target_of(const Attributes& attributes) {
  return dtype_from_onnx(attributes.get<int64_t>("to"));
}

void infer_cast_to(Inference& rule, DType target) {
  require(target == DType::Undefined || is(target, kCastable), "cannot cast to ", target);
  rule.set_type(0, target);
  infer_same_shape(rule);
  // Like Slice, this takes a size to fit in 32 bits.
  if (rule.in(0).constant || (target != DType::Int64 && target != DType::Int32)) return;
  rule.out().elements = rule.in(0).elements;
  if (!rule.out().elements || target == DType::Int64) return;
  for (Dim& dim : *rule.out().elements) {
    if (dim.is_constant()) dim = static_cast<int32_t>(dim.value());
  }
}

void infer_cast(Inference& rule) { infer_cast_to(rule, target_of(rule.attributes)); }
void infer_cast_like(Inference& rule) { infer_cast_to(rule, rule.dtype(1)); }

void cast(Call& call) { convert(call.in(0), call.out(), call.attributes.flag("saturate", true)); }

void expand_cast_like(Builder& b) {
  const DType target = b.in(1)->fact.dtype;
  if (target == DType::Undefined) return;
  Attributes attributes = b.attributes;
  attributes.set("to", static_cast<int64_t>(target));
  b.replace(b.op("Cast", {b.in(0)}, std::move(attributes)));
}

const Operators registered{
    {.name = "Cast", .types = kCastable, .since = 6, .infer = infer_cast, .kernel = cast},
    {.name = "CastLike",
     .inputs = {2},
     .types = kCastable,
     .infer = infer_cast_like,
     .kernel = cast,
     .expand = expand_cast_like},
};

}  // namespace
}  // namespace graphkiln
