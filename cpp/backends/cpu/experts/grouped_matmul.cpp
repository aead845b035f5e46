// Rows are sorted by the group that they select, so each matrix in use is read once, and no other.

#include "backends/cpu/experts/grouped_matmul.h"

#include <algorithm>
#include <array>

#include "backends/cpu/gemm/gemm.h"
#include "backends/cpu/gemm/rounding.h"
#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "base/tensor/convert.h"
#include "ops/support/operands.h"

namespace graphkiln::cpu {
namespace {

constexpr int64_t kMostRows = 192, kPanels = Streams::kMost;  // of a task

// Selections of one group that are neighbours in the sorted order.
struct Run {
  int64_t group, first, count;
};

// Fills `order` with the selections by group, and `runs` with its parts. Returns their number.
int64_t sort_by_group(std::span<const int64_t> chosen, std::span<int64_t> starts, int64_t* order,
                      Run* runs) {
  std::ranges::fill(starts, 0);
  cancellable_for(std::ssize(chosen), [&](int64_t i) {
    require(chosen[i] >= 0 && chosen[i] < std::ssize(starts), "group ", chosen[i],
            " is out of range for ", starts.size(), " groups");
    ++starts[chosen[i]];
  });
  int64_t count = 0;
  for (int64_t group = 0, first = 0; group < std::ssize(starts); ++group) {
    int64_t left = std::exchange(starts[group], first);
    for (int64_t parts = ceil_div(left, kMostRows); parts > 0; --parts) {
      const int64_t rows = left / parts;
      runs[count++] = {group, first, rows};
      first += rows;
      left -= rows;
    }
  }
  cancellable_for(std::ssize(chosen), [&](int64_t i) { order[starts[chosen[i]]++] = i; });
  return count;
}

Value* lower(Builder& b, const Match& m) {
  const Tensor& weights = m["w"]->constant();
  if (weights.dtype == DType::Float64 || weights.rank() != 3 || weights.count() == 0 ||
      m["x"]->fact.dtype != weights.dtype || m["x"]->fact.shape.value_or(Dims{}).size() != 2) {
    return nullptr;
  }
  Layout layout = weights.layout();
  if (b.attributes.flag("transB")) layout = layout.transposed({0, 2, 1});
  GroupedMatMul node{layout.shape[0], {{layout.shape[1], layout.shape[2]}}};
  const Tensor panels = pack_floats(converted(weights, DType::Float32), layout,
                                    precision_of(b.node), node.weights.operands);
  Value* bias = m["bias"];
  if (bias != nullptr) {
    bias = bias->constant() ? b.constant(converted(bias->constant(), DType::Float32))
                            : b.cast(bias, DType::Float32);
  }
  const Values inputs{left_operand(b, b.cast(m["x"], DType::Float32), node.weights),
                      b.constant(panels), b.cast(m["groups"], DType::Int64), bias};
  return b.cast(build_node(b, node, inputs)[0], weights.dtype);
}

const Registration registered({
    .nodes = {lowered<GroupedMatMul>({3, 4})},
    .node_rules = {{"grouped-matmul", {"GroupedMatMul(x, $w, groups, bias?)"}, lower}},
});

}  // namespace

void GroupedMatMul::infer(Inference& rule) const {
  using enum Operands;
  weights.check({F32xF32, F32xBF16, F32xF16, F32xQ4, F32xQ8, I8xQ4, I8xQ8, Rounded16, Rounded8});
  require(weights.shape.size() == 2, "its sizes do not describe packed weights");
  const int64_t depth = weights.shape[0];
  const int64_t columns = weights.shape[1];
  expect_packed(rule, 1, weights.panels(), groups);
  rule.set_type(0, DType::Float32);
  const auto row_bytes = micro_kernel(weights.operands).row_bytes;
  expect_type(rule, 0, row_bytes != nullptr ? DType::UInt8 : DType::Float32);
  expect_type(rule, 2, DType::Int64);
  if (rule.has(3)) expect_float(rule, 3);
  expect_shape(rule, 3, {groups, columns});
  const Dims& chosen = rule.shape(2, 2);
  rule.set_shape({chosen[0], chosen[1], columns});
  const Dim row = row_bytes != nullptr ? row_bytes(depth) : depth;
  expect_shape(rule, 0, rule.rank(0) == 3 ? Dims{chosen[0], chosen[1], row} : Dims{chosen[0], row});
}

void GroupedMatMul::bind(Binder& binder) const {
  const Panels all = weights.panels();
  const View x = binder.dense_input(0);
  const View chosen = binder.dense_input(2);
  const auto row_bytes = static_cast<int64_t>(x.shape.back() * size_of(x.dtype));
  const int64_t count = chosen.count();
  const int64_t per_row = x.rank() == 3 ? 1 : chosen.shape[1];
  const int64_t most_rows = std::min(count, kMostRows);
  const int64_t width = kPanels * all.kernel->columns;
  const int64_t across = ceil_div(all.columns, width);
  const int64_t widened = most_rows > all.kernel->most_direct_rows ? widened_floats(all) : 0;
  const int64_t flops = work_of({2, count, all.depth, all.columns});
  const bool has_bias = binder.has(3);
  const auto run = [=, groups = groups](const Frame& frame) {
    auto* order = frame.at<int64_t>(6);
    auto* runs = frame.at<Run>(7);
    const int64_t run_count = sort_by_group(std::span(frame.at<int64_t>(2), count),
                                            std::span(frame.at<int64_t>(5), groups), order, runs);
    // Reading a matrix costs about as much as eight rows.
    const int64_t work =
        work_of({count + 8 * run_count, all.depth, all.columns}) / all.kernel->speed;
    parallel_for(run_count * across, work, [&](int64_t task, int thread) {
      const auto [group, first, rows] = runs[task / across];
      const int64_t column = task % across * width;
      std::array<const void*, kMostRows> table;
      for (int64_t r = 0; r < rows; ++r)
        table[r] = frame.at<char>(0) + order[first + r] / per_row * row_bytes;
      Panels part = all.nth(frame.at(1), group);
      part.data += task % across * kPanels * all.panel_bytes;
      part.columns = std::min(width, all.columns - column);
      // The rows of the result are not evenly spaced, so they go there by way of the workspace.
      float* sums = frame.scratch(thread) + widened;
      multiply(
          {.a = table.data(),
           .rows = rows,
           .b = part,
           .c = sums,
           .c_stride = width,
           .post_ops = {.bias = has_bias ? frame.at(3) + group * all.columns + column : nullptr},
           .next = column + width < all.columns ? part.data + kPanels * all.panel_bytes : nullptr,
           .widened = rows > all.kernel->most_direct_rows ? frame.scratch(thread) : nullptr});
      for (int64_t r = 0; r < rows; ++r) {
        std::copy_n(sums + r * width, part.columns,
                    frame.at(4) + order[first + r] * all.columns + column);
      }
    });
  };
  // A profile counts only as many experts as can be chosen.
  const View experts = binder.input(1);
  const int64_t used = experts.count() / std::max(groups, int64_t{1}) * std::min(groups, count);
  binder.emit(
      {.kernel = "grouped-matmul",
       .micro_kernel = all.kernel->name,
       .reads = {x, experts.with(Layout::dense({used})), chosen,
                 has_bias ? binder.dense_input(3) : View{}},
       .writes = {binder.output(), binder.temporary(DType::Int64, {groups}),
                  binder.temporary(DType::Int64, {count}),
                  binder.temporary(DType::Int64, {std::min(groups, count) + count / kMostRows, 3})},
       .workspace = (widened + most_rows * width) * sizeof(float),
       .flops = flops,
       .run = run});
}

}  // namespace graphkiln::cpu
