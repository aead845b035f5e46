// softmax(q k * scale + mask) v, a few queries at a time, in memory linear in the length.

#include "backends/cpu/attention/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/gemm/gemm.h"
#include "backends/cpu/microkernels/rows.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"

namespace graphkiln::cpu {
namespace {

enum Operand : uint8_t { Query, Key, Val, Mask, Result };

// Up to this many queries do not repay packing the keys and values.
constexpr int64_t kFewQueries = 4;

Dims with_last_two(const Dims& shape, const Dim& rows, const Dim& columns) {
  Dims result(shape.begin(), shape.end() - 2);
  result.insert(result.end(), {rows, columns});
  return result;
}

struct Plan {
  std::array<Layout, 5> layouts;  // by operand, broadcast to the same batch axes
  int64_t queries, keys, key_width, value_width;
  float scale;
  bool masked, zero_for_nan, packs_keys, packs_values;
  Panels key_panels, value_panels;

  size_t batch_rank() const { return layouts[Result].rank() - 2; }
  int64_t row_stride(Operand operand) const { return layouts[operand].strides[batch_rank()]; }
  Layout matrix(Operand operand, int64_t rows, int64_t columns) const {
    return {{rows, columns}, {row_stride(operand), layouts[operand].strides.back()}};
  }
  int64_t block_rows() const {
    // A block's scores take up to three eighths of the second-level cache.
    const int64_t tile = key_panels.kernel->rows;
    const int64_t most = std::clamp<int64_t>(caches().l2 * 3 / 32 / keys / tile, 2, 12) * tile;
    return std::min(queries, round_up(ceil_div(queries, ceil_div(queries, most)), tile));
  }
  // An odd number of cache lines, so that the rows of a tile fall in different cache sets.
  int64_t score_stride() const { return (ceil_div(keys, 16) | 1) * 16; }
  int64_t key_count() const { return packs_keys ? key_panels.bytes / 4 : 0; }
  int64_t value_count() const { return packs_values ? value_panels.bytes / 4 : 0; }
  size_t workspace() const {
    return (key_count() + value_count() + block_rows() * (score_stride() + 1)) * sizeof(float);
  }
  int64_t flops() const {
    return work_of({2, layouts[Result].count() / value_width, keys, key_width + value_width});
  }

  void run(const Frame& frame) const {
    const int64_t rows = block_rows();
    const int64_t blocks = ceil_div(queries, rows);
    // What each thread has packed: its next block is usually of the same head.
    std::vector<std::array<const float*, 2>> packed(run_context().threads);
    parallel_for(
        layouts[Result].count() / (queries * value_width) * blocks, flops() / 4,
        [&](int64_t task, int thread) {
          const ContextScope alone(&RunContext::threads, 1);
          std::array<float*, 5> at{};
          const int64_t first = task % blocks * rows;
          for (const Operand operand : {Query, Key, Val, Mask, Result}) {
            if (operand == Mask && !masked) continue;
            at[operand] =
                frame.at(operand) + offset_of(layouts[operand], task / blocks, batch_rank());
            if (operand != Key && operand != Val) at[operand] += first * row_stride(operand);
          }
          float* packed_keys = frame.scratch(thread);
          float* packed_values = packed_keys + key_count();
          if (packs_keys && std::exchange(packed[thread][0], at[Key]) != at[Key]) {
            pack(key_panels, {at[Key]}, matrix(Key, key_width, keys), sizeof(float), packed_keys);
          }
          if (packs_values && std::exchange(packed[thread][1], at[Val]) != at[Val]) {
            pack(value_panels, {at[Val]}, matrix(Val, keys, value_width), sizeof(float),
                 packed_values);
          }
          if (packs_keys) at[Key] = packed_keys;
          if (packs_values) at[Val] = packed_values;
          attend(at, std::min(rows, queries - first), packed_values + value_count());
        });
  }

  void attend(const std::array<float*, 5>& at, int64_t rows, float* scores) const {
    const auto& row = routines<RowRoutines>();
    const int64_t stride = score_stride();
    float* const factors = scores + rows * stride;
    if (packs_keys) {
      multiply(at[Query], row_stride(Query),
               {.rows = rows, .b = key_panels.nth(at[Key]), .c = scores, .c_stride = stride});
    }
    for (int64_t r = 0; r < rows; ++r) {
      float* weights = scores + r * stride;
      if (!packs_keys) {
        row.dot_rows(at[Query] + r * row_stride(Query), at[Key], layouts[Key].strides.back(), keys,
                     key_width, weights);
      }
      factors[r] = 1 / row.exponentiate_flushed(weights, scale,
                                                masked ? at[Mask] + r * row_stride(Mask) : nullptr,
                                                weights, keys);
      if (zero_for_nan && std::isnan(factors[r])) {
        std::fill_n(weights, keys, 0.0F);
        factors[r] = 1;
      }
    }
    multiply(scores, stride,
             {.rows = rows,
              .b = value_panels.nth(at[Val]),
              .c = at[Result],
              .c_stride = row_stride(Result)});
    for (int64_t r = 0; r < rows; ++r) {
      float* result = at[Result] + r * row_stride(Result);
      row.scale(result, factors[r], result, value_width);
    }
  }
};

// The same shape, with its last two sizes replaced.
Shape resized(Shape shape, int64_t rows, int64_t columns) {
  shape[shape.size() - 2] = rows;
  shape.back() = columns;
  return shape;
}

// A view, broadcast along its last axis if need be, whose rows are contiguous.
View with_rows_of(Binder& binder, View view, int64_t length) {
  Shape shape = view.shape.empty() ? Shape{1} : view.shape;
  shape.back() = length;
  view = view.with(view.broadcast(shape));
  return length == 1 || view.strides.back() == 1 ? view : binder.dense(view);
}

}  // namespace

void Attention::infer(Inference& rule) const {
  for (size_t i = 0; i < rule.input_count(); ++i) expect_float(rule, i);
  for (const Operand operand : {Query, Key, Val})
    require(rule.rank(operand) >= 2, "its input ", int{operand}, " is no matrix");
  const Dims& q = rule.shape(Query);
  const Dims& k = rule.shape(Key);
  const Dims& v = rule.shape(Val);
  unify(q.back(), k[k.size() - 2], "the widths of queries and keys");
  Dims mask = rule.has(Mask) ? rule.shape(Mask) : Dims{};
  const Dim masked = mask.empty() ? 1 : std::exchange(mask.back(), 1);
  Dims shape = broadcast(with_last_two(q, q[q.size() - 2], 1), with_last_two(k, 1, 1));
  shape = broadcast(broadcast(shape, mask), with_last_two(v, 1, v.back()));
  // An empty batch may count its keys in any way: see `grouped` among the rules.
  if (shape[0] != 0) {
    const auto keys = broadcast(k.back(), masked);
    require(keys.has_value(), "its mask is for ", masked, " keys, but it has ", k.back());
    unify(*keys, v[v.size() - 2], "the numbers of keys and values");
  }
  rule.set_shape(std::move(shape));
}

void Attention::bind(Binder& binder) const {
  const Shape shape = binder.output_shape();
  const size_t rank = shape.size();
  const View v = binder.input(Val);
  View k = binder.input(Key);
  Plan attention{.queries = shape[rank - 2],
                 .keys = v.shape[v.rank() - 2],
                 .key_width = k.shape[k.rank() - 2],
                 .value_width = shape.back(),
                 .scale = scale,
                 .masked = binder.has(Mask),
                 .zero_for_nan = zero_for_nan};
  const View zero = binder.constant(Tensor::scalar(0.0F));
  if (attention.keys == 0) {
    return binder.set_output(0, zero.with(zero.broadcast(shape)));
  }
  // An empty sum is zero, and so is one product of zeros.
  const bool hollow = attention.key_width == 0;
  if (hollow) {
    attention.key_width = 1;
    k = zero;
  }
  const View q = hollow ? zero : with_rows_of(binder, binder.input(Query), attention.key_width);
  const View mask =
      attention.masked ? with_rows_of(binder, binder.input(Mask), attention.keys) : View{};
  // Heads go inside positions, so that joining them afterwards moves nothing.
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (rank > 3) std::rotate(order.begin() + 1, order.end() - 2, order.end() - 1);
  const View result = binder.output(0, order);

  attention.layouts = {q.broadcast(resized(shape, attention.queries, attention.key_width)),
                       k.broadcast(resized(shape, attention.key_width, attention.keys)),
                       v.broadcast(resized(shape, attention.keys, attention.value_width)),
                       mask.broadcast(resized(shape, attention.queries, attention.keys)), result};
  const bool few = attention.queries <= kFewQueries;
  attention.packs_keys = !few || attention.row_stride(Key) != 1;
  attention.packs_values = !few || v.strides.back() != 1 || attention.row_stride(Val) == 0 ||
                           padded(shape.back()) != shape.back();
  attention.key_panels = float_panels(attention.key_width, attention.keys);
  attention.value_panels = panels_for(
      Operands::F32xF32, {.depth = attention.keys,
                          .columns = shape.back(),
                          .stride = attention.packs_values ? 0 : attention.row_stride(Val)});
  binder.emit({.kernel = "attention",
               .micro_kernel = attention.key_panels.kernel->name,
               .reads = {q, k, v, mask},
               .writes = {result},
               .workspace = attention.workspace(),
               .flops = attention.flops(),
               .run = [attention](const Frame& frame) { attention.run(frame); }});
}

}  // namespace graphkiln::cpu
