#include "optimizer/fusion/rotary.h"

namespace graphkiln {
namespace {

// The value of which `part` is half number `side` along the last axis, or null.
Value* whole_of(const Value* part, size_t side) {
  const Node* cut = part->producer;
  if (cut == nullptr || (cut->type != "Slice" && cut->type != "Split")) return nullptr;
  Dims shape = Builder::shape(part);
  if (shape.empty() || !shape.back().is_constant() || shape.back() == 0) return nullptr;
  const int64_t half = shape.back().value();
  shape.back() = shape.back() * 2;
  Value* whole = cut->inputs[0];
  const auto is_only = [&](size_t input, int64_t number) {
    const Value* given = cut->input(input);
    return given != nullptr && given->fact.elements == Dims{number};
  };
  if (cut->type == "Split") {
    const bool fits = cut->outputs.size() == 2 && cut->outputs[side] == part;
    return fits && whole->fact.shape == shape ? whole : nullptr;
  }
  const bool fits = (is_only(3, -1) || is_only(3, std::ssize(shape) - 1)) &&
                    (cut->input(4) == nullptr || is_only(4, 1)) &&
                    (side == 0 ? is_only(1, 0) : is_only(1, half) || is_only(1, -half));
  return fits && whole->fact.shape && Builder::shape(whole).back() == shape.back() ? whole
                                                                                   : nullptr;
}

}  // namespace

std::vector<std::string> rotary_patterns() {
  return {"Add(Mul(x, cos), Mul(joined:Concat(Neg(high), low), sin))",
          "joined:Concat(Sub(Mul(low, cos), Mul(high, sin)), Add(Mul(high, cos), Mul(low, sin)))"};
}

Value* rotated_value(const Match& m) {
  Value* x = m.has_ranks() ? whole_of(m["low"], 0) : nullptr;
  if (x == nullptr || x != whole_of(m["high"], 1) || !m.is_closed() ||
      (m["x"] != nullptr && m["x"] != x)) {
    return nullptr;
  }
  const size_t rank = Builder::shape(m["joined"]).size();
  if (normalize_axis(m.node("joined").attributes.get<int64_t>("axis"), rank) + 1 != rank)
    return nullptr;
  const Dim angles = Builder::shape(m["x"] != nullptr ? x : m["low"]).back();
  for (const Value* table : {m["cos"], m["sin"]}) {
    if (Builder::shape(table).empty() || Builder::shape(table).back() != angles) return nullptr;
  }
  return x;
}

}  // namespace graphkiln
