// Conversions between element types.

#include <cmath>

#include "base/tensor/convert.h"
#include "base/tensor/number_text.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/map_blocks.h"

namespace graphkiln {
namespace {

constexpr int kCastable = Numbers | Bools | Strings;

DType target_of(const Attributes& attributes) {
  return dtype_from_onnx(attributes.get<int64_t>("to"));
}

std::string_view round_mode_of(const Attributes& attributes) {
  const std::string_view mode = attributes.text("round_mode", "up");
  require(mode == "up" || mode == "down" || mode == "nearest", "round_mode cannot be ",
          quote(mode));
  return mode;
}

void infer_cast_to(Inference& rule, DType target) {
  round_mode_of(rule.attributes);
  require(target == DType::Undefined || is(target, kCastable), "cannot cast to ", target);
  rule.set_type(0, target);
  infer_same_shape(rule);
  if (!rule.in(0).constant && (target == DType::Int64 || target == DType::Int32))
    rule.out().elements = rule.in(0).elements;
}

void infer_cast(Inference& rule) { infer_cast_to(rule, target_of(rule.attributes)); }
void infer_cast_like(Inference& rule) { infer_cast_to(rule, rule.dtype(1)); }

// Rounds the numbers within float8_e8m0's range to powers of two.
void round_to_powers(const Tensor& from, const Tensor& to, bool nearest, bool saturate) {
  const auto round = [=](double x) {
    if (!(x >= 0x1p-127 && x <= 0x1p127)) return x;
    const double below = std::ldexp(1.0, std::ilogb(x));
    return nearest && x >= 1.5 * below ? 2 * below : below;
  };
  for_each_run({to, DType::Float64, saturate}, {{from, DType::Float64}}, [&](const Run& run) {
    map_run<double, double>(run, round, std::index_sequence<0>{});
  });
}

// Skips the wide type that `convert` goes through, if the source is among `Sources`.
template <class Target, class... Sources>
bool cast_directly(const Tensor& from, const Tensor& to) {
  if (to.dtype != dtype_of<Target> || ((from.dtype != dtype_of<Sources>) && ...)) return false;
  dispatch<Sources...>(from.dtype, [&]<class T>() {
    map_blocks<T>(to, [](Lane<T> x) { return static_cast<Target>(x); }, from);
  });
  return true;
}

void cast(Call& call) {
  Tensor from = call.in(0);
  const Tensor& to = call.out();
  if (from.dtype == to.dtype) return convert(from, to);
  if (cast_directly<float, bool, uint8_t, int32_t, double>(from, to)) return;
  if (cast_directly<int32_t, int64_t>(from, to)) return;
  if (to.dtype == DType::String) return format_numbers(from, to);
  if (from.dtype == DType::String) from = parse_numbers(from, to.dtype);
  const std::string_view mode = round_mode_of(call.attributes);
  const bool saturate = call.attributes.flag("saturate", true);
  if (to.dtype == DType::Float8E8M0 && mode != "up")
    return round_to_powers(from, to, mode == "nearest", saturate);
  convert(from, to, saturate);
}

void expand_cast_like(Builder& b) {
  const DType target = b.in(1)->fact.dtype;
  if (target == DType::Undefined) return;
  Attributes attributes = b.attributes;
  attributes.set("to", static_cast<int64_t>(target));
  b.replace(b.op("Cast", {b.in(0)}, std::move(attributes)));
}

void infer_bit_cast(Inference& rule) {
  const DType from = rule.dtype(0);
  const DType to = target_of(rule.attributes);
  require(is_plain(to) && (from == DType::Undefined || bits_of(from) == bits_of(to)),
          "cannot read the bits of ", from, " as ", to);
  rule.set_type(0, to);
  infer_same_shape(rule);
}

void bit_cast(Call& call) {
  // Kernels rely on a boolean being 0 or 1, so any other byte becomes true.
  Tensor bits = call.in(0);
  bits.dtype = call.out().dtype == DType::Bool ? DType::UInt8 : call.out().dtype;
  convert(bits, call.out());
}

const Operators registered{
    {.name = "BitCast",
     .types = Tensors & ~Strings,
     .flags = KeepsLayout,
     .infer = infer_bit_cast,
     .kernel = bit_cast},
    {.name = "Cast",
     .types = kCastable,
     .flags = KeepsLayout,
     .since = 6,
     .infer = infer_cast,
     .kernel = cast},
    {.name = "CastLike",
     .inputs = {2},
     .types = kCastable,
     .infer = infer_cast_like,
     .kernel = cast,
     .expand = expand_cast_like},
};

}  // namespace
}  // namespace graphkiln
