// Activation functions that exporters spell out in arithmetic.

#include "optimizer/engine/rule.h"

namespace graphkiln {
namespace {

// x * (1 + curve) / 2, in each order of the products.
std::vector<std::string> gated_by(std::initializer_list<std::string_view> curves) {
  std::vector<std::string> patterns;
  for (const std::string_view curve : curves) {
    patterns.push_back(cat("Mul(Mul(x, Add(", curve, ", 1)), 0.5)"));
    patterns.push_back(cat("Mul(x, Mul(Add(", curve, ", 1), 0.5))"));
    patterns.push_back(cat("Mul(Mul(x, 0.5), Add(", curve, ", 1))"));
  }
  return patterns;
}

Value* gelu(Builder& b, const Match& m) { return m.is_closed() ? b.op("Gelu", {m["x"]}) : nullptr; }

Value* tanh_gelu(Builder& b, const Match& m) {
  return m.is_closed() ? b.op("Gelu", {m["x"]}, {{"approximate", std::string("tanh")}}) : nullptr;
}

Value* hard_swish(Builder& b, const Match& m) {
  return m.is_closed() && is(m["x"]->fact.dtype, Floats) ? b.op("HardSwish", {m["x"]}) : nullptr;
}

const Simplifications registered{
    {"gelu", gated_by({"Erf(Div(x, 1.41421356))", "Erf(Mul(x, 0.70710678))"}), gelu},
    {"tanh-gelu",
     gated_by({"Tanh(Mul(Add(x, Mul(Pow(x, 3), 0.044715)), 0.79788456))",
               "Tanh(Mul(Add(x, Mul(Mul(Mul(x, x), x), 0.044715)), 0.79788456))"}),
     tanh_gelu},
    {"hard-swish",
     {"Div(Mul(x, Clip(Add(x, 3), 0, 6)), 6)", "Mul(x, Div(Clip(Add(x, 3), 0, 6), 6))"},
     hard_swish},
};

}  // namespace
}  // namespace graphkiln
