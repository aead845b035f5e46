// Group and instance normalization. One pass finds the statistics in the image's own layout, and an
// element-wise program applies them, together with whatever follows.

#include <algorithm>
#include <cmath>

#include "backends/cpu/microkernels/rows.h"
#include "backends/cpu/registry.h"
#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"

namespace graphkiln::cpu {
namespace {

// A chunk is read twice, so it should stay in cache. Its size is fixed, so that the order of a sum
// does not depend on the threads.
constexpr int64_t kChunkElements = 16384, kChunkColumns = 256;

// Dense memory as [outer, length, inner], with `length` in chunks. A group is `span` neighbouring
// columns of one outer index.
struct Chunks {
  Chunks(AxisSplit split, int64_t span)
      : split(split),
        span(span),
        width(std::min(split.inner, kChunkColumns)),
        rows(kChunkElements / width),
        count(ceil_div(split.length, rows)) {}

  int64_t rows_of(int64_t chunk) const { return std::min(rows, split.length - chunk * rows); }
  void measure(const float* x, float* means, float* squares) const;
  std::pair<double, double> merge(int64_t group, const float* means, const float* squares) const;

  AxisSplit split;
  int64_t span, width, rows, count;
};

// For each column of each chunk, its mean and its sum of squared deviations from that.
void Chunks::measure(const float* x, float* means, float* squares) const {
  const int64_t across = ceil_div(split.inner, width);
  const int64_t work = std::min(rows, split.length) * width + 32;
  parallel_ranges(split.outer * count * across, work, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t chunk = task / across;
      const int64_t column = task % across * width;
      const int64_t row = chunk / count * split.length + chunk % count * rows;
      const int64_t place = chunk * split.inner + column;
      routines<RowRoutines>().moments(x + row * split.inner + column, rows_of(chunk % count),
                                      split.inner, std::min(width, split.inner - column),
                                      means + place, squares + place);
    }
  });
}

// The mean and variance of a group. No term is negative, so a large mean cancels nothing.
std::pair<double, double> Chunks::merge(int64_t group, const float* means,
                                        const float* squares) const {
  const int64_t first =
      group * span / split.inner * count * split.inner + group * span % split.inner;
  const auto average = [&](auto term) {
    double sum = 0;
    cancellable_for(count, [&](int64_t chunk) {
      const auto size = static_cast<double>(rows_of(chunk));
      for (int64_t i = 0; i < span; ++i) sum += term(first + chunk * split.inner + i, size);
    });
    return sum / static_cast<double>(split.length * span);
  };
  const double mean = average([&](int64_t i, double size) { return size * means[i]; });
  return {mean, average([&](int64_t i, double size) {
            return squares[i] + size * (means[i] - mean) * (means[i] - mean);
          })};
}

// For each channel of each image, the mean of its group, and its scale over the group's deviation.
struct GroupStatistics {
  static constexpr std::string_view kType = "graphkiln.GroupStatistics";

  int64_t groups;
  float epsilon;

  void parameters(Parameters p) {
    p("num_groups", groups);
    p("epsilon", epsilon);
  }
  void infer(Inference& rule) const;
  void bind(Binder& binder) const;
};

void GroupStatistics::infer(Inference& rule) const {
  for (const size_t input : {0, 1}) expect_float(rule, input);
  Dims shape = rule.shape(0);
  require(shape.size() >= 2 && shape[1].is_positive() && shape[1].is_constant() && groups > 0 &&
              shape[1].value() % groups == 0,
          "cannot divide the channels of shape ", shape, " into ", groups, " groups");
  unify(shape[1], rule.shape(1, 1)[0], "the numbers of channels");
  std::fill(shape.begin() + 2, shape.end(), 1);
  for (const size_t output : {0, 1}) {
    rule.set_type(output, DType::Float32);
    rule.set_shape(output, shape);
  }
}

void GroupStatistics::bind(Binder& binder) const {
  const View x = binder.input(0);
  const int64_t batch = x.shape[0];
  const int64_t channels = x.shape[1];
  const int64_t members = channels / groups;
  const int64_t pixels = count_of(std::span(x.shape).subspan(2));
  Ints order = x.order();
  const bool channel_last = order.back() == 1 && pixels > 1;
  std::erase_if(order, [](int64_t axis) { return axis < 2; });
  order.insert(channel_last ? order.end() : order.begin(), 1);
  order.insert(order.begin(), 0);
  const Chunks chunks = channel_last ? Chunks({Shape{batch, pixels, channels}, 1}, members)
                                     : Chunks({Shape{batch * groups, members * pixels}, 1}, 1);
  const Shape partial{chunks.split.outer, chunks.count, chunks.split.inner};
  binder.emit({.kernel = "group-statistics",
               .reads = {binder.dense_input(0, order), binder.dense_input(1)},
               .writes = {binder.output(0), binder.output(1), binder.temporary(x.dtype, partial),
                          binder.temporary(x.dtype, partial)},
               .run = [=, *this](const Frame& frame) {
                 chunks.measure(frame.at(0), frame.at(4), frame.at(5));
                 const int64_t work = 16 * (chunks.count * chunks.span + members);
                 parallel_ranges(batch * groups, work, [&](int64_t begin, int64_t end) {
                   for (int64_t group = begin; group < end; ++group) {
                     const auto [mean, variance] = chunks.merge(group, frame.at(4), frame.at(5));
                     const double factor = 1 / std::sqrt(variance + epsilon);
                     const float* scale = frame.at(1) + group % groups * members;
                     for (int64_t i = 0; i < members; ++i) {
                       frame.at(2)[group * members + i] = static_cast<float>(mean);
                       frame.at(3)[group * members + i] = static_cast<float>(scale[i] * factor);
                     }
                   }
                 });
               }});
}

Value* lower(Builder& b, const Match& m) {
  Value* x = m["x"];
  const Dims shape = x->fact.shape.value_or(Dims{});
  // Broadcasting would not notice a wrong number of channels in a run.
  if (!is_float(x) || !is_float(m["scale"]) || !is_float(m["bias"]) || shape.size() < 3 ||
      !shape[1].is_constant() || shape[1] == 0)
    return nullptr;
  const GroupStatistics node{b.node.type == "GroupNormalization"
                                 ? b.attributes.get<int64_t>("num_groups")
                                 : shape[1].value(),
                             b.attributes.real("epsilon", 1e-5F)};
  const Values found = build_node(b, node, {x, m["scale"]}, {}, 2);
  Ints column(shape.size() - 1, 1);
  column[0] = -1;
  Value* scaled = b.op("Mul", {b.op("Sub", {x, found[0]}), found[1]});
  return b.op("Add", {scaled, b.op("Reshape", {m["bias"], b.ints(column)})});
}

const Registration registered({
    .nodes = {lowered<GroupStatistics>({2}, {2})},
    .region_rules = {{"group-norm", {"GroupNormalization(x, $scale, $bias)"}, lower},
                     {"instance-norm", {"InstanceNormalization(x, $scale, $bias)"}, lower}},
});

}  // namespace
}  // namespace graphkiln::cpu
