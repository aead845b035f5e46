#pragma once

#include "backends/cpu/simd/integer.h"
#include "ops/builder.h"

// A matrix product or convolution of unsigned bytes with packed weights. Its result starts as
// 32-bit sums; rules then make it real numbers, which a formula may follow, and then levels.
namespace graphkiln::cpu {

struct IntegerNode {
  static constexpr std::string_view kType = "graphkiln.IntegerProduct";
  // Scales and biases have one number, or one for each column.
  enum Input : uint8_t { kX, kPanels, kZero, kTable, kReaches, kScales, kBias, kResidual, kInputs };

  Values inputs;
  Attributes attributes;

  // Sums of `x` less `zero` times constant `weights` less `weight_zeros`. `conv` holds the
  // attributes of a convolution, and is null for a matrix product.
  IntegerNode(Builder& b, Value* x, Value* zero, const Tensor& weights, const Ints& weight_zeros,
              const Attributes* conv);
  explicit IntegerNode(const Node& node) : inputs(node.inputs), attributes(node.attributes) {
    inputs.resize(kInputs);
  }

  bool is_conv() const { return attributes.get<Ints>("packed_from").size() > 2; }
  bool is_depthwise() const;
  int64_t columns() const { return attributes.get<Ints>("packed_from")[is_conv() ? 0 : 1]; }

  void add_to_sums(Builder& b, const Ints& offsets);
  void yield_reals();
  // Needs both scales and a bias, which then count in steps.
  void yield_levels(const Levels& levels);
  void add_to_levels(Value* other, const Residual& residual);

  Value* build(Builder& b) const { return b.op(std::string(kType), inputs, attributes); }
};

}  // namespace graphkiln::cpu
