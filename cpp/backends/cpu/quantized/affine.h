#pragma once

#include <cmath>
#include <optional>

#include "backends/cpu/registry.h"

namespace graphkiln::cpu {

inline bool is_bytes(const Value* value) {
  return value->fact.dtype == DType::UInt8 || value->fact.dtype == DType::Int8;
}
inline bool is_single(const Value* value) {
  return value == nullptr || (value->fact.shape && product(*value->fact.shape) == 1);
}
inline bool is_known(const Value* value) { return value == nullptr || value->constant(); }

// The one scale and zero point of a QuantizeLinear or DequantizeLinear between float32 and bytes.
struct Affine {
  float scale;
  int32_t zero;

  bool operator==(const Affine&) const = default;
};

inline std::optional<Affine> affine_of(const Node& node) {
  const bool quantizes = node.type == "QuantizeLinear";
  const Value* scale = node.inputs[1];
  const Value* zero = node.input(2);
  if (!is_float(quantizes ? node.inputs[0] : node.output()) || !is_float(scale) ||
      !is_bytes(quantizes ? node.output() : node.inputs[0]) || !is_known(scale) ||
      !is_known(zero) || !is_single(scale) || !is_single(zero) ||
      node.attributes.integer("precision", 0) > static_cast<int64_t>(DType::Float32)) {
    return std::nullopt;
  }
  const Affine affine{*scale->constant().as<float>(),
                      zero != nullptr ? static_cast<int32_t>(zero->constant().to_int()) : 0};
  return std::isnormal(affine.scale) && affine.scale > 0 ? std::optional(affine) : std::nullopt;
}

}  // namespace graphkiln::cpu
