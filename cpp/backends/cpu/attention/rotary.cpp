// Rotary embedding in one pass: element i of a row's first half and of its second are a point,
// which is turned by an angle.

#include <algorithm>

#include "backends/cpu/microkernels/rows.h"
#include "backends/cpu/registry.h"
#include "base/system/thread_pool.h"

namespace graphkiln::cpu {
namespace {

enum Operand : uint8_t { X, Cos, Sin, Result };

constexpr int64_t kTaskRows = 64;

// The tables have an entry for each element of a row, or one for each pair.
struct Rotary {
  static constexpr std::string_view kType = "graphkiln.Rotary";

  void infer(Inference& rule) const;
  void bind(Binder& binder) const;
};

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

Value* lower(Builder& b, const Match& m) {
  Value* x = m.has_ranks() ? whole_of(m["low"], 0) : nullptr;
  if (x == nullptr || !is_float(x) || x != whole_of(m["high"], 1) || !m.is_closed() ||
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
  return build_node(b, Rotary{}, {x, m["cos"], m["sin"]})[0];
}

void Rotary::infer(Inference& rule) const {
  Dims shape;
  for (const Operand operand : {X, Cos, Sin}) {
    expect_float(rule, operand);
    Dims own = rule.shape(operand);
    require(!own.empty() && own.back().is_constant(), "its input ", int{operand}, " has no rows");
    const int64_t width = rule.shape(X).back().value();
    require(width % 2 == 0 && (own.back() == width || own.back() == width / 2), "its input ",
            int{operand}, " has shape ", own);
    own.back() = width;
    shape = broadcast(shape, own);
  }
  rule.set_shape(std::move(shape));
}

void Rotary::bind(Binder& binder) const {
  const Shape shape = binder.output_shape();
  const int64_t pairs = shape.back() / 2;
  const auto last = std::ssize(shape) - 1;
  Launch launch{.kernel = "rotary"};
  for (const Operand operand : {X, Cos, Sin}) {
    View view = binder.input(operand);
    if (view.strides.back() != 1) view = binder.dense_input(operand);
    Shape target = shape;
    target.back() = view.shape.back();
    launch.reads.push_back(view.with(view.broadcast(target)));
  }
  Ints order = launch.reads[X].order();
  std::erase(order, last);
  order.push_back(last);
  launch.writes = {binder.output(0, order)};

  std::array<Layout, 4> rows;
  std::array<int64_t, 4> second_half{};
  for (const Operand operand : {X, Cos, Sin, Result}) {
    rows[operand] =
        (operand == Result ? launch.writes[0] : launch.reads[operand]).transposed(order);
    second_half[operand] = rows[operand].shape.back() - pairs;
    rows[operand].shape.back() = 1;
  }
  coalesce(rows);
  launch.run = [=](const Frame& frame) {
    const size_t outer = rows[X].rank() - 1;
    const int64_t length = rows[X].shape.back();
    const int64_t across = ceil_div(length, kTaskRows);
    const int64_t count = rows[X].count();
    parallel_for(count / length * across, 2 * count * pairs, [&](int64_t task, int) {
      const int64_t first = task % across * kTaskRows;
      const auto halves = [&](Operand operand) {
        const int64_t stride = rows[operand].strides.back();
        return RotaryPairs{
            frame.at(operand) + offset_of(rows[operand], task / across, outer) + first * stride,
            second_half[operand], stride};
      };
      routines<RowRoutines>().rotate(halves(X), halves(Cos), halves(Sin), halves(Result),
                                     std::min(kTaskRows, length - first), pairs);
    });
  };
  binder.emit(std::move(launch));
}

const Registration registered({
    .nodes = {lowered<Rotary>({3})},
    .region_rules =
        {{"rotary",
          {"Add(Mul(x, cos), Mul(joined:Concat(Neg(high), low), sin))",
           "joined:Concat(Sub(Mul(low, cos), Mul(high, sin)), Add(Mul(high, cos), Mul(low, sin)))"},
          lower}},
});

}  // namespace
}  // namespace graphkiln::cpu
