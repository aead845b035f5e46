#include "backends/device/squares.h"

#include <array>

namespace graphkiln::device {
namespace {

constexpr auto kSquares = std::to_array<std::string_view>({"Pow(x, 2)", "Mul(x, x)"});

Value* rms_norm(Builder& b, const Match& m) {
  Value* x = m["x"];
  if (bits_of(x->fact.dtype) != 16 || !m.has_ranks() || !m.is_closed()) return nullptr;
  const Dims& shape = Builder::shape(x);
  const Ints axes = m["axes"]->constant().to_ints();
  if (shape.empty() || !shape.back().is_constant() ||
      !m.node("sum").attributes.flag("keepdims", true) ||
      (axes != Ints{-1} && axes != Ints{std::ssize(shape) - 1}))
    return nullptr;
  Value* ones = b.op("Expand", {b.scalar(1, x), b.ints({shape.back().value()})});
  return b.op("RMSNormalization", {x, ones},
              {{"epsilon", static_cast<float>(m.number("epsilon"))}});
}

Value* wide_root(Builder& b, const Match& m) {
  if (m["x"]->fact.dtype != DType::Float16) return nullptr;
  const auto wide = [&](std::string_view name) { return b.cast(m[name], DType::Float32); };
  Value* x = wide("x");
  const Node& sum = m.node("sum");
  Value* total = b.op(sum.type, {b.op("Mul", {x, x}), m["axes"]}, sum.attributes);
  if (m["epsilon"] != nullptr) total = b.op("Add", {total, wide("epsilon")});
  Value* root = m["power"] != nullptr ? b.op("Pow", {total, wide("power")}) : b.op("Sqrt", {total});
  return b.cast(root, DType::Float16);
}

}  // namespace

std::vector<Rule> rms_norm_rules() {
  std::vector<std::string> patterns;
  for (const std::string_view square : kSquares) {
    const std::string root = cat("Sqrt(Add(sum:ReduceMean(", square, ", $axes), #epsilon))");
    patterns.push_back(cat("Div(x, ", root, ")"));
    patterns.push_back(cat("Mul(x, Reciprocal(", root, "))"));
    patterns.push_back(cat("Mul(x, Div(1, ", root, "))"));
  }
  return {{"rms-norm", std::move(patterns), rms_norm}};
}

std::vector<Rule> wide_square_rules() {
  std::vector<std::string> patterns;
  for (const std::string_view square : kSquares) {
    for (const std::string_view reduction : {"ReduceMean", "ReduceSum"}) {
      const std::string sum = cat("sum:", reduction, "(", square, ", axes?)");
      for (const std::string& total : {sum, cat("Add(", sum, ", epsilon)")}) {
        patterns.push_back(cat("Sqrt(", total, ")"));
        patterns.push_back(cat("Pow(", total, ", #power)"));
      }
    }
  }
  return {{"wide-squares", std::move(patterns), wide_root}};
}

}  // namespace graphkiln::device
