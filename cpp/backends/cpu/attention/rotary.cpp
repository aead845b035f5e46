// Rotary embedding in one pass: element i of a row's first half and of its second are a point,
// which is turned by an angle.

#include <algorithm>

#include "backends/cpu/microkernels/rows.h"
#include "backends/cpu/registry.h"
#include "base/system/thread_pool.h"
#include "optimizer/fusion/rotary.h"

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

Value* lower(Builder& b, const Match& m) {
  Value* x = rotated_value(m);
  return x != nullptr && is_float(x) ? build_node(b, Rotary{}, {x, m["cos"], m["sin"]})[0]
                                     : nullptr;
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
    .region_rules = {{"rotary", rotary_patterns(), lower}},
});

}  // namespace
}  // namespace graphkiln::cpu
