// Attention, a block of queries and a tile of keys at a time. It keeps no scores, reads keys and
// values where they lie, and skips those that no query of the block sees.

#include "backends/cpu/microkernels/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/microkernels/conversions.h"
#include "backends/cpu/microkernels/rows.h"
#include "backends/cpu/processor.h"
#include "backends/cpu/registry.h"
#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "ops/attention/dot_product.h"
#include "optimizer/engine/options.h"

namespace graphkiln::cpu {
namespace {

using enum heads::Operand;
constexpr size_t kResult = Sink + 1, kParts = kResult + 1;

// A block's queries and sums stay in the second-level cache.
constexpr int64_t kMostRows = 320, kBlockFloats = 40960;
// From here on it repays gathering a tile whose rows lie far apart.
constexpr int64_t kLeastRowsToGather = 64;
// Rounding pays with this many queries and keys, and heads this wide.
constexpr int64_t kLeastRoundedLength = 384, kLeastRoundedWidth = 48;
// Up to this many queries are decoding: their keys are split into parts, for the threads to share.
constexpr int64_t kFewQueries = 4, kMostParts = 32, kMostRowsWithRoom = 1024;
// A bias at most this low may hide a key. It does if the key's weight is sure to underflow.
constexpr float kLowBias = -1000, kUnderflow = 200;
// Decoding has no time to bound the scores, and takes them to be below this.
constexpr float kHugeScore = 1e30F;

// Where an operand's elements lie. A group is the heads that share their keys and values.
struct Place {
  Layout groups;
  int64_t head = 0, row = 0;  // strides
  DType dtype = DType::Undefined;

  explicit operator bool() const { return dtype != DType::Undefined; }
};

// A group's rows are its heads at each position in turn, so a block spans few positions.
struct Plan {
  heads::Options options;
  std::array<Place, kParts> places;
  int64_t groups, heads, queries, keys, key_width, value_width;
  float scale;
  int64_t block_rows, parts;
  const AttentionRoutines::Kernel* kernel;
  bool rounds;

  int64_t rows() const { return heads * queries; }
  int64_t blocks() const { return ceil_div(rows(), block_rows); }
  bool decodes() const { return queries <= kFewQueries; }
  // What each part of a row's keys leaves: its sums, top and total.
  int64_t part_size() const { return value_width + 2; }
  int64_t tile_floats() const {
    return checked_multiply(std::min(keys, kKeyTile), checked_add(key_width, value_width));
  }
  int64_t row_floats() const { return key_width * (rounds ? 2 : 1) + part_size(); }
  int64_t block_floats() const {
    const int64_t panel = routines<AttentionRoutines>().panel;
    if (rows() < kLeastPanelRows) return 0;
    return checked_add(kKeyTile * panel,
                       checked_multiply(round_up(block_rows, panel), row_floats()));
  }
  int64_t flops() const {
    int64_t seen = keys - (options.right_window >= 0 ? std::min(queries, keys) / 2 : 0);
    if (options.left_window >= 0) seen = std::min(seen - 1, options.left_window) + 1;
    return work_of({2, groups, rows(), seen, key_width + value_width});
  }
};

// One thread's view of one block.
class Block {
 public:
  Block(const Plan& plan, const Frame& frame, int thread, int64_t index)
      : plan_(plan),
        frame_(frame),
        index_(index),
        first_(index % plan.blocks() * plan.block_rows),
        block_{rows_.data(),
               std::min(plan.block_rows, plan.rows() - first_),
               plan.key_width,
               plan.value_width,
               plan.scale,
               plan.options.softcap,
               plan.options.fill.value_or(NAN),
               plan.row_floats(),
               frame.scratch(thread)} {
    const int64_t group = index / plan.blocks();
    for (size_t i = 0; i <= kResult; ++i)
      offsets_[i] = offset_of(plan.places[i].groups, group, plan.places[i].groups.rank());
    const heads::Options& options = plan.options;
    // No sequence is this long, and the bound keeps the sums below from overflowing.
    const auto near = [](int64_t n) { return std::clamp<int64_t>(n, -(1LL << 60), 1LL << 60); };
    const int64_t past = plan.places[Past] ? near(*at<int64_t>(Past)) : 0;
    length_ =
        plan.places[Lengths] ? std::clamp<int64_t>(*at<int64_t>(Lengths), 0, plan.keys) : plan.keys;
    const auto key = [&](int64_t position) { return std::clamp<int64_t>(position, 0, length_); };
    const float* const query = at(Query);
    const float* const bias = at(Bias);
    for_each_row([&](QueryRow& row, int64_t position, auto offset) {
      row.query = query + offset(Query);
      row.bias = bias != nullptr ? bias + offset(Bias) : nullptr;
      position += past;
      row.seen = {
          options.left_window < 0 ? 0 : key(position - near(options.left_window)),
          options.right_window < 0 ? length_ : key(position + near(options.right_window) + 1)};
    });
    if (bias != nullptr) skip_hidden_keys();
    for (const QueryRow& row : rows()) {
      if (row.seen.begin >= row.seen.end) continue;
      seen_ = {std::min(seen_.begin, row.seen.begin), std::max(seen_.end, row.seen.end)};
    }
    // Tiles start at the same keys in any block, so that a row's result does not depend on it.
    first_tile_ = seen_.begin / kKeyTile;
    tiles_ = std::max<int64_t>(ceil_div(seen_.end, kKeyTile) - first_tile_, 1);
    part_tiles_ = ceil_div(tiles_, plan.parts);
  }

  void attend(int64_t part) {
    if (part * part_tiles_ >= tiles_) return;
    float* const result = at(kResult);
    for_each_row([&](QueryRow& row, int64_t, auto offset) {
      row.sums = plan_.parts > 1 ? part_of(row, part) : result + offset(kResult);
    });
    kernel_.start(block_);
    const int64_t begin = (first_tile_ + part * part_tiles_) * kKeyTile;
    for_each_tile(
        {std::max(begin, seen_.begin), std::min(begin + part_tiles_ * kKeyTile, seen_.end)},
        [&](const KeyTile& tile) { kernel_.add(block_, tile); });
    kernel_.finish(block_);
    if (plan_.parts == 1) return normalize();
    for (const QueryRow& row : rows()) {
      row.sums[plan_.value_width] = row.top;
      row.sums[plan_.value_width + 1] = row.total;
    }
  }

  // In the order of the keys, whichever threads made the parts.
  void merge() {
    const int64_t width = plan_.value_width;
    const int64_t parts = ceil_div(tiles_, part_tiles_);
    float* const result = at(kResult);
    for_each_row([&](QueryRow& row, int64_t, auto offset) {
      row.sums = result + offset(kResult);
      std::fill_n(row.sums, width, 0.0F);
      row.top = -INFINITY;
      row.total = 0;
      for (int64_t p = 0; p < parts; ++p) row.top = std::max(row.top, part_of(row, p)[width]);
      for (int64_t p = 0; p < parts; ++p) {
        const float* const part = part_of(row, p);
        const float share = std::exp(part[width] - row.top);
        routines_.accumulate(part, share, row.sums, width);
        row.total += part[width + 1] * share;
      }
    });
    normalize();
  }

 private:
  std::span<QueryRow> rows() const { return {block_.rows, static_cast<size_t>(block_.count)}; }

  template <class T = float>
  T* at(size_t operand) const {
    return plan_.places[operand] ? frame_.at<T>(operand) + offsets_[operand] : nullptr;
  }
  float* part_of(const QueryRow& row, int64_t part) const {
    const int64_t number = index_ * plan_.block_rows + (&row - block_.rows);
    return frame_.at(kParts) + (number * plan_.parts + part) * plan_.part_size();
  }

  // Calls `body(row, position, offset)`, where `offset(operand)` locates the row in its group.
  void for_each_row(auto body) {
    int64_t position = first_ / plan_.heads;
    int64_t head = first_ % plan_.heads;
    for (QueryRow& row : rows()) {
      body(row, position, [&](size_t operand) {
        return head * plan_.places[operand].head + position * plan_.places[operand].row;
      });
      if (++head == plan_.heads) head = 0, ++position;
    }
  }

  // Keys or values in float32: where they lie, or else in `buffer`.
  FloatRows read(heads::Operand operand, KeyRange range, int64_t width, float* buffer) const {
    const Place& place = plan_.places[operand];
    const int64_t first = offsets_[operand] + range.begin * place.row;
    const int64_t count = range.end - range.begin;
    const bool dense = place.row == width;
    if (place.dtype == DType::Float32) {
      const float* const from = frame_.at(operand) + first;
      if (dense || block_.count < kLeastRowsToGather) return {from, place.row};
      for (int64_t j = 0; j < count; ++j)
        std::copy_n(from + j * place.row, width, buffer + j * width);
      return {buffer, width};
    }
    const auto& all = routines<ConversionRoutines>();
    const Conversion widen = (place.dtype == DType::Float16 ? all.float16 : all.bfloat16).widen;
    const uint16_t* const from = frame_.at<uint16_t>(operand) + first;
    for (int64_t j = 0; j < (dense ? 1 : count); ++j)
      widen(from + j * place.row, buffer + j * width, 0, dense ? count * width : width, {});
    return {buffer, width};
  }

  // The tile from key `first` on, if it lies in one piece. It may be the next task's.
  Ahead ahead(heads::Operand operand, int64_t first, int64_t width) const {
    const Place& place = plan_.places[operand];
    const auto size = static_cast<int64_t>(place.dtype == DType::Float32 ? 4 : 2);
    const int64_t count = std::clamp<int64_t>(seen_.end - first, 0, kernel_.tile);
    return {frame_.at<char>(operand) + (offsets_[operand] + first * place.row) * size,
            place.row == width ? count * width * size : 0};
  }

  void for_each_tile(KeyRange range, FunctionRef<void(const KeyTile&)> body) const {
    float* const keys = block_.scratch + plan_.block_floats();
    float* const values = keys + std::min(plan_.keys, kKeyTile) * plan_.key_width;
    for (int64_t begin = range.begin; begin < range.end;) {
      const int64_t end = std::min(range.end, (begin / kernel_.tile + 1) * kernel_.tile);
      body({{begin, end},
            read(Key, {begin, end}, plan_.key_width, keys),
            read(Val, {begin, end}, plan_.value_width, values),
            ahead(Key, end, plan_.key_width),
            ahead(Val, end, plan_.value_width)});
      begin = end;
      if (begin % (64 * kKeyTile) == 0) check_cancelled();
    }
  }

  // No score is larger in size. Infinite if any operand is not finite, as skipping could hide that.
  float score_bound() const {
    if (plan_.decodes()) return kHugeScore;
    bool finite = true;
    const auto extend = [&](float& bound, FloatRows x, int64_t rows, int64_t width) {
      const float largest = routines_.largest(x, rows, width);
      finite &= std::isfinite(largest);
      bound = std::max(bound, largest);
    };
    std::array<float, 3> bounds{};
    for (const QueryRow& row : rows()) extend(bounds[Query], {row.query, 0}, 1, plan_.key_width);
    for_each_tile({0, length_}, [&](const KeyTile& tile) {
      const int64_t count = tile.range.end - tile.range.begin;
      extend(bounds[Key], tile.keys, count, plan_.key_width);
      extend(bounds[Val], tile.values, count, plan_.value_width);
    });
    const float terms = std::abs(plan_.scale) * static_cast<float>(plan_.key_width);
    return finite ? bounds[Query] * bounds[Key] * terms : INFINITY;
  }

  // Narrows each row's keys to those between the first and the last that its bias lets through.
  void skip_hidden_keys() {
    std::optional<float> bound;
    QueryRow previous{};
    KeyRange narrowed{};
    for (QueryRow& row : rows()) {
      if (row.bias != previous.bias || row.seen.begin != previous.seen.begin ||
          row.seen.end != previous.seen.end) {
        previous = row;
        narrowed = row.seen;
        const float highest = routines_.trim(row.bias, kLowBias, narrowed);
        bool exact = true;
        if (narrowed.begin >= narrowed.end) {
          exact = highest == -INFINITY && plan_.options.zero_hidden_rows;
        } else if (narrowed.begin != row.seen.begin || narrowed.end != row.seen.end) {
          if (!bound) bound = score_bound();
          exact = row.bias[narrowed.begin] - highest > 2.1F * *bound + kUnderflow;
        }
        if (!exact) narrowed = row.seen;
      }
      row.seen = narrowed;
    }
  }

  // The product of the values with weights of zero, which keeps their NaNs.
  void weigh_by_zero(float* sums) const {
    std::fill_n(sums, plan_.value_width, 0.0F);
    for_each_tile({0, length_}, [&](const KeyTile& tile) {
      for (int64_t j = 0; j < tile.range.end - tile.range.begin; ++j)
        routines_.accumulate(tile.values.data + j * tile.values.stride, 0, sums, plan_.value_width);
    });
  }

  void normalize() {
    const heads::Options& options = plan_.options;
    const float* const sinks = at(Sink);
    const auto scale = routines<RowRoutines>().scale;
    for_each_row([&](QueryRow& row, int64_t, auto offset) {
      if (sinks != nullptr) row.total += std::exp(sinks[offset(Sink)] - row.top);
      if (row.seen.begin >= row.seen.end && options.zero_hidden_rows) {
        std::fill_n(row.sums, plan_.value_width, 0.0F);
      } else if (!options.zero_for_nan || row.total > 0) {
        scale(row.sums, 1 / row.total, row.sums, plan_.value_width);
      } else if (row.total != 0) {
        weigh_by_zero(row.sums);
      }
    });
  }

  const Plan& plan_;
  const Frame& frame_;
  const AttentionRoutines& routines_ = routines<AttentionRoutines>();
  const AttentionRoutines::Kernel& kernel_ = *plan_.kernel;
  int64_t index_, first_;
  std::array<int64_t, kResult + 1> offsets_;  // of the group, by operand
  std::array<QueryRow, kMostRows> rows_;
  QueryBlock block_;
  int64_t length_;
  KeyRange seen_{plan_.keys, 0};  // by any row
  int64_t first_tile_, tiles_, part_tiles_;
};

void run(const Plan& plan, const Frame& frame) {
  const int64_t blocks = plan.groups * plan.blocks();
  // Decoding waits for memory, not for arithmetic.
  const int64_t work = plan.flops() / (plan.decodes() ? 1 : 4);
  parallel_for(blocks * plan.parts, work, [&](int64_t task, int thread) {
    Block(plan, frame, thread, task / plan.parts).attend(task % plan.parts);
  });
  if (plan.parts == 1) return;
  parallel_for(blocks, work_of({plan.groups, plan.rows(), plan.parts, plan.part_size()}),
               [&](int64_t block, int thread) { Block(plan, frame, thread, block).merge(); });
}

// A view, broadcast along its last axis if need be, whose rows are contiguous.
View with_rows_of(Binder& binder, View view, int64_t length) {
  Shape shape = view.shape.empty() ? Shape{1} : view.shape;
  shape.back() = length;
  view = view.with(view.broadcast(shape));
  return length == 1 || view.strides.back() == 1 ? view : binder.dense(view);
}

// The operands as matrices, or as matrices of one element.
std::vector<View> operands_of(Binder& binder, const Plan& plan, const View& zero) {
  std::vector<View> views(kResult);
  // An empty sum is zero, and so is one product of zeros.
  const bool hollow = binder.input(Query).shape.back() == 0;
  for (const heads::Operand operand : {Query, Key})
    views[operand] = hollow ? zero : with_rows_of(binder, binder.input(operand), plan.key_width);
  views[Val] = with_rows_of(binder, binder.input(Val), plan.value_width);
  if (binder.has(Bias)) views[Bias] = with_rows_of(binder, binder.input(Bias), plan.keys);
  for (const heads::Operand operand : {Past, Lengths, Sink}) {
    if (!binder.has(operand)) continue;
    View& view = views[operand] = binder.input(operand);
    view.shape.resize(operand == Sink ? 3 : 4, 1);
    view.strides.resize(view.shape.size(), 0);
  }
  return views;
}

// Finds the groups along the innermost axis of the batch, which has `shape`.
void place_operands(Plan& plan, std::span<const View> views, Shape shape) {
  if (shape.size() == 2) shape.insert(shape.begin(), 1);
  const size_t axis = shape.size() - 3;
  const int64_t all = shape[axis];
  const auto has_own_heads = [&](const View& view) {
    return view.rank() >= 3 && view.shape[view.rank() - 3] > 1 &&
           view.strides[view.rank() - 3] != 0;
  };
  const bool shared = !has_own_heads(views[Key]) && !has_own_heads(views[Val]);
  plan.heads = shared ? all : plan.options.grouped ? all / views[Val].shape[1] : 1;
  for (size_t i = 0; i < views.size(); ++i) {
    if (!views[i]) continue;
    const bool per_group = i == Key || i == Val;
    Shape target = shape;
    if (per_group && has_own_heads(views[i])) target[axis] = all / plan.heads;
    Layout layout = views[i];
    // Its own last two sizes, and its own heads where a stride of zero repeats them.
    for (size_t back = 1; back <= std::min<size_t>(layout.rank(), 3); ++back) {
      if (back < 3 || !has_own_heads(views[i])) layout.shape.end()[-back] = 1;
      if (back < 3) target.end()[-back] = 1;
    }
    layout = layout.broadcast(target);
    const int64_t head = has_own_heads(views[i]) ? layout.strides[axis] : 0;
    const size_t rank = views[i].rank();
    const int64_t row = rank >= 2 && views[i].shape[rank - 2] > 1 ? views[i].strides[rank - 2] : 0;
    layout.shape.resize(axis + 1);
    layout.strides.resize(axis + 1);
    layout.shape[axis] = all / plan.heads;
    layout.strides[axis] = per_group ? head : head * plan.heads;
    plan.places[i] = {std::move(layout), head, row, views[i].dtype};
  }
  plan.groups = plan.places[kResult].groups.count();
}

void choose_kernel(Plan& plan, bool may_round) {
  const auto& all = routines<AttentionRoutines>();
  plan.kernel = plan.rows() < kLeastPanelRows ? &all.rows : &all.panels;
  if (!may_round || !has_micro_kernel(Operands::Rounded16) ||
      std::min(plan.rows(), plan.keys) < kLeastRoundedLength ||
      std::min(plan.key_width, plan.value_width) < kLeastRoundedWidth ||
      std::max(plan.key_width, plan.value_width) > kMostRoundedWidth) {
    return;
  }
  const bool has_vnni = micro_kernel(Operands::Rounded16).has_features != nullptr;
  const auto& rounded = has_vnni ? all.rounded_vnni : all.rounded;
  plan.rounds = rounded.add != nullptr;
  if (plan.rounds) plan.kernel = &rounded;
}

bool bind_attention(Binder& binder) {
  if (binder.in(Query).dtype != DType::Float32) return false;
  const Shape shape = binder.output_shape();
  const size_t rank = shape.size();
  const View v = binder.input(Val);
  const int64_t width = binder.input(Query).shape.back();
  Plan plan{.options = heads::Options::of(binder.node()),
            .queries = shape[rank - 2],
            .keys = v.shape[v.rank() - 2],
            .key_width = std::max<int64_t>(width, 1),
            .value_width = shape.back()};
  plan.scale = plan.options.scale.value_or(1 / std::sqrt(static_cast<float>(width)));
  const View zero = plan.keys == 0 || width == 0 ? binder.constant(Tensor::scalar(0.0F)) : View{};
  if (plan.keys == 0) {
    binder.set_output(0, zero.with(zero.broadcast(shape)));
    return true;
  }
  std::vector<View> views = operands_of(binder, plan, zero);
  // Heads go inside positions, so that joining them afterwards moves nothing.
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (rank > 3) std::rotate(order.begin() + 1, order.end() - 2, order.end() - 1);
  views.push_back(binder.output(0, order));
  place_operands(plan, views, shape);

  const int64_t panel = routines<AttentionRoutines>().panel;
  const int64_t rows = plan.rows();
  // Decoding's parts follow from its blocks, so those must not depend on the threads.
  const int64_t shared = plan.decodes() ? kMostRows
                                        : std::max(rows * plan.groups / (4 * run_context().threads),
                                                   kLeastRowsToGather);
  const int64_t most =
      std::min({kMostRows, kBlockFloats / (plan.key_width + plan.value_width), shared});
  const int64_t blocks = ceil_div(rows, std::max(most / panel, int64_t{1}) * panel);
  plan.block_rows = std::min(rows, round_up(ceil_div(rows, blocks), panel));
  plan.parts = plan.decodes() ? std::min(kMostParts, ceil_div(plan.keys, kKeyTile)) : 1;
  choose_kernel(plan, binder.attributes().flag("may_round"));
  Launch launch{.kernel = "attention",
                .micro_kernel = plan.rounds ? micro_kernel(Operands::Rounded16).name : "",
                .reads = {views.begin(), views.end() - 1},
                .writes = {views.back()},
                .workspace = static_cast<size_t>(checked_multiply(
                    checked_add(plan.block_floats(), plan.tile_floats()), int64_t{sizeof(float)})),
                .flops = plan.flops()};
  if (plan.decodes()) {
    // Room for all parts lets a growing cache keep its plan, but a large batch cannot spare it.
    const int64_t parts = plan.groups * rows <= kMostRowsWithRoom ? kMostParts : plan.parts;
    launch.writes.push_back(binder.temporary(
        DType::Float32, {plan.groups, plan.blocks(), plan.block_rows, parts, plan.part_size()}));
  }
  launch.run = [plan = std::move(plan)](const Frame& frame) { run(plan, frame); };
  binder.emit(std::move(launch));
  return true;
}

Value* allow_rounding(Builder& b, const Match&) {
  if (precision_of(b.node) < Precision::Bits16 || b.attributes.has("may_round")) return nullptr;
  Attributes attributes = b.attributes;
  attributes.set("may_round", int64_t{1});
  return b.op(b.node.type, b.node.inputs, std::move(attributes));
}

const Registration registered({
    .node_rules = {{"narrow-attention",
                    {"ai.graphkiln.Attention(q, k, v, bias?, past?, lengths?, sink?)"},
                    allow_rounding}},
    .kernels = {{.type = heads::kAttention, .bind = bind_attention, .rule = "attention"}},
});

}  // namespace
}  // namespace graphkiln::cpu
