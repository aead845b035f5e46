// y[writes(i)] += x[reads(i)] for each point i of a box, where both maps are affine and a point
// that falls outside either tensor is skipped. This one operator pads, crops, rearranges, unfolds
// and sums shifted copies, which is all that the search leaves around a product or a convolution.

#include <algorithm>
#include <numeric>

#include "backends/cpu/conv/image_window.h"
#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/microkernels/windows.h"
#include "base/function_ref.h"
#include "base/system/budget_allocator.h"
#include "base/system/thread_pool.h"
#include "ops/core/call.h"

namespace graphkiln::cpu {
namespace {

constexpr std::string_view kStandardType = "ai.graphkiln.AffineSum";
constexpr int64_t kLargestNumber = int64_t{1} << 28;  // so that no index overflows
constexpr int64_t kMostPointsPerElement = 1024;
constexpr int64_t kSpanElements = 8192;

// One tensor's indices. Per axis, `matrix` has a coefficient for each iterator and then a constant.
struct IndexMap {
  Ints matrix;
  Layout layout;

  std::span<const int64_t> row(size_t axis) const {
    const size_t width = matrix.size() / layout.rank();
    return std::span(matrix).subspan(axis * width, width);
  }

  // Negative if the point is outside the tensor.
  int64_t offset(const Ints& point) const {
    int64_t result = 0;
    for (size_t axis = 0; axis < layout.rank(); ++axis) {
      const auto terms = row(axis);
      const int64_t at =
          std::inner_product(point.begin(), point.end(), terms.begin(), terms.back());
      if (at < 0 || at >= layout.shape[axis]) return -1;
      result += at * layout.strides[axis];
    }
    return result;
  }

  // How far a step of the iterator moves in memory, or zero if some step may leave the tensor.
  int64_t step(size_t iterator, const Ints& extents) const {
    int64_t result = 0;
    for (size_t axis = 0; axis < layout.rank(); ++axis) {
      const auto terms = row(axis);
      if (terms[iterator] == 0) continue;
      int64_t low = terms.back();
      int64_t high = low;
      for (size_t i = 0; i < extents.size(); ++i)
        (terms[i] < 0 ? low : high) += terms[i] * (extents[i] - 1);
      if (low < 0 || high >= layout.shape[axis] || extents[iterator] == 1) return 0;
      result += terms[iterator] * layout.strides[axis];
    }
    return result;
  }
};

class Nest {
 public:
  Nest(const Attributes& attributes, Layout x, Layout y)
      : extents_(attributes.get<Ints>("extents")),
        reads_{attributes.get<Ints>("reads"), std::move(x)},
        writes_{attributes.get<Ints>("writes"), std::move(y)} {}

  // The points along one iterator, which need no checks between them.
  struct Line {
    int64_t length = 1, x_step = 1, y_step = 1;
  };

  // Takes the longest line that `suits` out of the box.
  Line take_line(FunctionRef<bool(const Line&)> suits) {
    Line best;
    size_t taken = extents_.size();
    for (size_t i = 0; i < extents_.size(); ++i) {
      const Line line{extents_[i], reads_.step(i, extents_), writes_.step(i, extents_)};
      if (line.length > best.length && line.x_step != 0 && line.y_step != 0 && suits(line)) {
        best = line;
        taken = i;
      }
    }
    if (taken < extents_.size()) extents_[taken] = 1;
    line_length_ = best.length;
    return best;
  }

  // Calls `visit(offset in x, offset in y)`.
  void for_each_point(FunctionRef<void(int64_t, int64_t)> visit) const {
    Ints point(extents_.size());
    const int64_t work = line_length_ + std::ssize(reads_.matrix) + std::ssize(writes_.matrix);
    const ContextScope in_order(&RunContext::threads, 1);  // parallel only to be cancellable
    parallel_ranges(count_of(extents_), work, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i, graphkiln::advance(point, extents_)) {
        const int64_t from = reads_.offset(point);
        if (const int64_t to = writes_.offset(point); from >= 0 && to >= 0) visit(from, to);
      }
    });
  }

 private:
  Ints extents_;
  IndexMap reads_, writes_;
  int64_t line_length_ = 1;
};

void infer(Inference& rule) {
  const auto numbers = [&](std::string_view name, int64_t least) -> const Ints& {
    const Ints& values = rule.attributes.get<Ints>(name);
    require(
        std::ranges::all_of(values, [=](int64_t v) { return v >= least && v <= kLargestNumber; }),
        "its ", name, " are out of range");
    return values;
  };
  expect_float(rule, 0);
  const Ints& extents = numbers("extents", 1);
  const Shape& shape = numbers("sizes", 1);
  require(extents.size() <= kMaxRank && !shape.empty(), "it has too many extents, or no sizes");
  require(numbers("writes", -kLargestNumber).size() == shape.size() * (extents.size() + 1),
          "its writes do not fit its sizes");
  rule.set_shape(to_dims(shape));
  require(rule.rank(0) > 0 &&
              numbers("reads", -kLargestNumber).size() == rule.rank(0) * (extents.size() + 1),
          "its reads do not fit its input");
  const auto input = to_ints(rule.shape(0));
  require(!input || count_of(extents) / kMostPointsPerElement <=
                        std::max(count_of(*input), count_of(shape)),
          "its extents are too large for its tensors");
}

void kernel(Call& call) {
  Nest nest(call.attributes, call.in(0).layout(), call.out().layout());
  const Nest::Line line = nest.take_line([](const Nest::Line&) { return true; });
  const float* x = call.in(0).as<float>();
  float* y = call.out().as<float>();
  std::fill_n(y, call.out().count(), 0.0F);
  nest.for_each_point([&](int64_t from, int64_t to) {
    for (int64_t i = 0; i < line.length; ++i) y[to + i * line.y_step] += x[from + i * line.x_step];
  });
}

// The output as rows of contiguous elements, each the sum of some rows of the input.
struct RowSums {
  // Neighbouring rows whose terms differ only by a shift.
  struct Span {
    int64_t row, rows, x_step, first_tap, taps;
  };

  int64_t columns;
  BudgetedVector<Span> spans;
  BudgetedVector<Windows::Tap> taps;

  RowSums(const Nest& whole, int64_t count) {
    Nest nest = whole;
    columns = nest.take_line([&](const Nest::Line& line) {
                    return line.x_step == 1 && line.y_step == 1 && count % line.length == 0;
                  })
                  .length;
    bool aligned = true;
    nest.for_each_point([&](int64_t, int64_t to) { aligned = aligned && to % columns == 0; });
    if (!aligned) {
      nest = whole;
      columns = 1;
    }
    // A counting sort of the points by row.
    BudgetedVector<int64_t> ends(count / columns + 1);
    nest.for_each_point([&](int64_t, int64_t to) { ++ends[to / columns + 1]; });
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    BudgetedVector<int64_t> terms(ends.back());
    nest.for_each_point([&](int64_t from, int64_t to) { terms[ends[to / columns]++] = from; });
    for (int64_t row = 0, begin = 0; row < count / columns; begin = ends[row++])
      append(row, std::span(terms).subspan(begin, ends[row] - begin));
  }

  bool is_plain_copy() const {
    return std::ranges::all_of(spans, [&](const Span& span) {
      return span.taps == 1 && taps[span.first_tap].input == span.row * columns &&
             (span.rows == 1 || span.x_step == columns);
    });
  }

 private:
  void append(int64_t row, std::span<const int64_t> terms) {
    if (!spans.empty() && spans.back().rows * columns < kSpanElements) {
      Span& span = spans.back();
      const auto first = std::span(taps).subspan(span.first_tap);
      if (span.rows == 1 && !terms.empty() && !first.empty())
        span.x_step = terms[0] - first[0].input;
      if (std::ranges::equal(first, terms, [&](const Windows::Tap& tap, int64_t term) {
            return tap.input + span.rows * span.x_step == term;
          })) {
        ++span.rows;
        return;
      }
    }
    spans.push_back({row, 1, 0, std::ssize(taps), std::ssize(terms)});
    for (const int64_t term : terms) taps.push_back({.input = term});
  }
};

struct AffineSum {
  static constexpr std::string_view kType = "graphkiln.AffineSum";

  void infer(Inference& rule) const { infer_anchor(rule, kStandardType); }
  void bind(Binder& binder) const;
};

void AffineSum::bind(Binder& binder) const {
  const Attributes& attributes = binder.attributes();
  const auto order_of = [&](std::string_view flag, size_t rank) {
    return attributes.flag(flag) ? channels_last(rank) : Ints{};
  };
  const Shape& shape = attributes.get<Ints>("sizes");
  const Ints order = order_of("writes_image", shape.size());
  const View x = binder.dense_input(0, order_of("reads_image", binder.input(0).rank()));
  const Layout y = Layout::dense(shape, order);
  const auto sums = std::make_shared<const RowSums>(Nest(attributes, x, y), y.count());
  if (program_of(attributes).empty() && y.count() == x.count() && sums->is_plain_copy()) {
    return binder.set_output(0, x.with(y));
  }
  Launch launch{.kernel = "affine-sum", .reads = {x}};
  const Epilogue epilogue(binder, launch, {shape, order, sums->columns});
  launch.run = [sums, epilogue, work = x.count() + y.count()](const Frame& frame) {
    const int64_t columns = sums->columns;
    const int64_t spans = std::ssize(sums->spans);
    parallel_ranges(spans, ceil_div(work, spans), [&](int64_t begin, int64_t end) {
      for (const RowSums::Span& span : std::span(sums->spans).subspan(begin, end - begin)) {
        routines<WindowRoutines>().average({.x = frame.at(0),
                                            .x_step = span.x_step,
                                            .taps = sums->taps.data() + span.first_tap,
                                            .tap_count = span.taps,
                                            .divisor = 1,
                                            .y = epilogue.result(frame, span.row),
                                            .pixels = span.rows,
                                            .channels = columns,
                                            .post_ops = epilogue.post_ops(frame, span.row, 0)});
        epilogue.complete(frame, span.row, 0, span.rows, columns);
      }
    });
  };
  epilogue.emit(binder, std::move(launch));
}

Value* lower(Builder& b, const Match& m) { return build_anchor(b, AffineSum{}, {m["x"]}); }

const Operators operators{{.name = kStandardType, .infer = infer, .kernel = kernel}};
const Registration registered({
    .nodes = {lowered<AffineSum>({1, kMany})},
    .node_rules = {{"affine-sum", {"ai.graphkiln.AffineSum(x)"}, lower}},
});

}  // namespace
}  // namespace graphkiln::cpu
