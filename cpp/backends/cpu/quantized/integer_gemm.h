#pragma once

#include "backends/cpu/conv/image_window.h"

namespace graphkiln::cpu {

// A matrix product or convolution of unsigned bytes with packed weights. Its result starts as
// 32-bit sums; rules then make it real numbers, which element-wise operators may follow, and then
// bytes.
struct IntegerGemm {
  static constexpr std::string_view kType = "graphkiln.IntegerGemm";
  // Offsets, scales and biases have one number, or one for each column. For a result in bytes,
  // scales and bias are both there, and count in its steps.
  enum Input : uint8_t { kX, kPanels, kZero, kOffsets, kScales, kBias, kResidual, kInputs };

  Packing weights;
  int64_t groups = 1;
  bool joins_taps = false, has_zeros = false;
  DType result = DType::Int32;
  Requantization requantization;

  void parameters(Parameters p);
  void infer(Inference& rule) const;
  void bind(Binder& binder) const;

  bool is_conv() const { return weights.shape.size() > 2; }
  int64_t columns() const { return weights.shape[is_conv() ? 0 : 1]; }
  // Its weights are then not packed, but floats less their zero points.
  bool is_depthwise() const { return is_conv() && cpu::is_depthwise(weights.shape, groups); }
  Panels panels() const;
};

// Whether float32 holds every sum of bytes times these filters, as a depthwise one needs.
bool has_exact_float_sums(const Tensor& filters, const Ints& zeros);

// One that a rule is making or changing.
struct IntegerGemmDraft : IntegerGemm {
  Values inputs = Values(kInputs);
  Attributes attributes;

  // Sums of `x` less `zero` times constant weights less their `zeros`, for the builder's node.
  IntegerGemmDraft(Builder& b, Value* x, Value* zero, const Tensor& plain, const Ints& zeros);
  explicit IntegerGemmDraft(const Node& node);

  Value* build(Builder& b) const;
};

}  // namespace graphkiln::cpu
