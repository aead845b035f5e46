#pragma once

#include <optional>

#include "ops/attention/heads.h"

// Scaled dot-product attention: the one node that every spelling of it becomes.
namespace graphkiln::heads {

// softmax(cap(q kᵀ * scale) + bias) v, on the last two axes. The others broadcast. Keys and values
// may be in 16 bits, and for a device the queries and bias too; all else is float32.
constexpr std::string_view kAttention = "ai.graphkiln.Attention";
enum Operand : uint8_t { Query, Key, Val, Bias, Past, Lengths, Sink };

// Query i is at position past + i, and sees the keys below `lengths` that are in its window.
// `past`, `lengths`, `sink` and `grouped` need operands with four axes.
struct Options {
  Value* bias = nullptr;
  std::optional<float> fill;  // a bias this low replaces the score, as in masked_fill
  Value *past = nullptr, *lengths = nullptr;    // vectors with one number, or one per batch entry
  int64_t left_window = -1, right_window = -1;  // -1 for no bound; causal is 0 to the right
  bool zero_hidden_rows = false;                // a query that sees no key gives zeros, and not NaN
  bool zero_for_nan = false;                    // weights of NaN become zero, as in PyTorch's guard
  bool grouped = true;         // consecutive query heads share one of fewer key heads
  std::optional<float> scale;  // one over the root of the head size by default
  float softcap = 0;
  Value* sink = nullptr;  // for each head, a score that takes part in the softmax but has no value

  // The node has neither of these, so asking for one gives its decomposition.
  DType softmax_type = DType::Undefined;
  // The scores to return as well.
  enum class Stage : uint8_t { Scaled, Capped, Biased, Normalized, None } report = Stage::None;

  static Options of(const Node& attention);
};

struct Result {
  Value *output, *scores;
};

// Takes any floats, and gives results of the type of `q`.
Result attend(Builder& b, Value* q, Value* k, Value* v, const Options& options);

// The attribute `scale` of ONNX Runtime's operators, where zero stands for the default.
std::optional<float> nonzero_scale(const Builder& b);

}  // namespace graphkiln::heads
