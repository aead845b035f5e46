#include "ops/nn/sweep.h"

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "ops/support/scratch.h"

namespace graphkiln {

Sweep::Sweep(std::vector<WindowAxis> window) : axes(std::move(window)), step(axes.back().stride) {
  for (const WindowAxis& axis : axes) {
    inputs = checked_multiply(inputs, axis.input);
    outputs = checked_multiply(outputs, axis.output);
    taps = checked_multiply(taps, axis.kernel);
  }
  expect_scratch({std::min(taps, inputs), sizeof(Run)});  // of one output
}

// `row` holds the outputs to cover, and the tap and input reached on the axes before `axis`.
void Sweep::add_runs(size_t axis, const Ints& position, Run row, std::vector<Run>& runs) const {
  const WindowAxis& a = axes[axis];
  const bool innermost = axis + 1 == axes.size();
  const int64_t start = position[axis] * a.stride - a.pad_begin;
  const int64_t reach = innermost ? (row.count - 1) * a.stride : 0;
  const Inside useful(start + reach, a.dilation, a.kernel, a.input + reach);
  for (int64_t k = useful.first; k < useful.last; ++k) {
    const int64_t at = start + k * a.dilation;
    const Run run{row.tap * a.kernel + k, row.output, row.input * a.input + at, row.count};
    if (!innermost) {
      add_runs(axis + 1, position, run, runs);
    } else if (const Inside part(at, step, row.count, a.input); part.count() > 0) {
      runs.push_back(
          {run.tap, run.output + part.first, run.input + part.first * step, part.count()});
    }
  }
}

Sweep::Tile Sweep::tile(int64_t begin, int64_t end) const {
  Tile tile{begin, end};
  Ints position(axes.size());
  for (int64_t output = begin; output < end;) {
    int64_t rest = output;
    for (size_t axis = axes.size(); axis-- > 0; rest /= axes[axis].output) {
      position[axis] = rest % axes[axis].output;
    }
    const int64_t count = std::min(end - output, axes.back().output - position.back());
    add_runs(0, position, {0, output, 0, count}, tile.runs);
    output += count;
  }
  return tile;
}

void Sweep::for_each_tile(int64_t planes, int64_t width, int64_t reads, int64_t uses,
                          FunctionRef<void(int64_t, const Tile&)> body) const {
  const int64_t depth = work_of({taps, std::max<int64_t>(reads, 1)});
  // Panels are padded to a register, so only the runs shrink with fewer outputs than fill one.
  width = items_at_once(std::max<int64_t>(items_at_once(width, depth), 8), taps);
  // At worst, each tap of each output is a run. All planes share those.
  const int64_t finding = work_of({taps, 16}) / std::max<int64_t>(planes, 1);
  const int64_t work = work_of({std::min(width, outputs), work_of({depth, uses}) + finding});
  parallel_ranges(ceil_div(outputs, width) * planes, work, [&](int64_t begin, int64_t end) {
    Tile current{-1, -1};
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / planes * width;
      if (current.begin != first) current = tile(first, std::min(outputs, first + width));
      body(task % planes, current);
    }
  });
}

std::vector<double> window_sizes(const std::vector<WindowAxis>& axes, bool with_padding) {
  std::vector<double> sizes{1};
  for (const WindowAxis& a : axes) {
    const int64_t before = with_padding ? 0 : a.pad_begin;
    const int64_t length = a.input + (with_padding ? a.pad_begin + a.pad_end : 0);
    std::vector<double> next = cancellable_vector<double>(std::ssize(sizes) * a.output);
    cancellable_for(a.output, [&](int64_t o) {
      check_cancelled_before(std::ssize(sizes));
      const int64_t count = Inside(o * a.stride - before, a.dilation, a.kernel, length).count();
      for (size_t i = 0; i < sizes.size(); ++i)
        next[i * a.output + o] = sizes[i] * static_cast<double>(count);
    });
    sizes = std::move(next);
  }
  return sizes;
}

}  // namespace graphkiln
