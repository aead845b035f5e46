// Windows that treat each channel alone: depthwise convolution and pooling.

#include "backends/cpu/conv/depthwise_pooling.h"

#include <algorithm>

#include "backends/cpu/microkernels/windows.h"
#include "base/system/budget_allocator.h"
#include "base/system/cancellation.h"
#include "base/system/memory.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"

namespace graphkiln::cpu {
namespace {

constexpr int64_t kRunElements = 4096;
// A wider line is cut into runs only once its result is known to fit in memory.
constexpr int64_t kWidestKept = 1 << 20;
// A timeout is noticed only between tasks, and this often while a line is cut.
constexpr int64_t kMostTaskWork = 1 << 26, kOutputsPerLook = 1 << 16;

// Output positions along an axis whose windows meet the input with the same taps.
struct Run {
  int64_t first, count;
  int64_t first_tap, last_tap;
  int64_t padded_taps;  // those within the input or its padding
};

Run run_at(const WindowAxis& axis, int64_t output) {
  const int64_t start = position(axis, output, 0);
  const auto taps_before = [&](int64_t limit) {
    return std::min(ceil_div(std::max<int64_t>(limit - start, 0), axis.dilation), axis.kernel);
  };
  return {output, 1, taps_before(0), taps_before(axis.input),
          taps_before(axis.input + axis.pad_end)};
}

int64_t longest_run(const ImageWindow& window, bool slides) {
  return round_up(ceil_div(kRunElements, window.channels), slides ? 7 : 8);
}

// A kernel that slides takes care of the padding along a line, and is given only the first taps.
BudgetedVector<Run> runs_of_line(const ImageWindow& window, bool slides) {
  const int64_t longest = longest_run(window, slides);
  const auto taps = [](const Run& run) {
    return std::tie(run.first_tap, run.last_tap, run.padded_taps);
  };
  BudgetedVector<Run> runs;
  for (int64_t output = 0; output < window.axes[2].output; ++output) {
    if (output % kOutputsPerLook == kOutputsPerLook - 1) check_cancelled();
    const Run next = slides ? Run{output, 1, 0, 1, 1} : run_at(window.axes[2], output);
    if (!runs.empty() && runs.back().count < longest && taps(runs.back()) == taps(next)) {
      ++runs.back().count;
    } else {
      runs.push_back(next);
    }
  }
  return runs;
}

class Sweep {
 public:
  Sweep(const ImageWindow& window, bool counts_padding, bool slides = false, int64_t group_size = 1)
      : window_(window), counts_padding_(counts_padding), slides_(slides), group_size_(group_size) {
    if (window.axes[2].output <= kWidestKept) runs_ = runs_of_line(window, slides);
  }

  size_t workspace() const {
    size_t bytes = sizeof(Windows::Tap);
    for (const WindowAxis& axis : window_.axes) bytes *= std::min(axis.kernel, axis.input);
    return round_up(static_cast<int64_t>(bytes), kAlignment);
  }
  int64_t operations() const {
    return work_of(
        {window_.batch, window_.output_pixels(), window_.channels, window_.taps(), group_size_});
  }

  // Calls `apply(windows, first output pixel, thread)` with all but the weights and the output
  // filled in.
  void run(const Frame& frame, FunctionRef<void(Windows&, int64_t, int)> apply) const {
    const int64_t channels = window_.channels;
    const int64_t lines = window_.batch * window_.axes[0].output * window_.axes[1].output;
    const BudgetedVector<Run> late =
        runs_.empty() ? runs_of_line(window_, slides_) : BudgetedVector<Run>();
    const std::span<const Run> runs = runs_.empty() ? late : runs_;
    const bool whole_lines = lines >= 32 && operations() <= work_of({lines, kMostTaskWork});
    const int64_t per_task = whole_lines ? std::ssize(runs) : 1;
    const int64_t across = std::ssize(runs) / per_task;
    parallel_for(lines * across, operations() / 4, [&](int64_t task, int thread) {
      const auto& [depth, height, width] = window_.axes;
      const int64_t line = task / across;
      const int64_t plane = line / height.output;
      const Run slab = run_at(depth, plane % depth.output);
      const Run band = run_at(height, line % height.output);
      auto* const taps = frame.scratch<Windows::Tap>(thread);
      for (const Run& run : runs.subspan(task % across, per_task)) {
        int64_t count = 0;
        for (int64_t d = slab.first_tap; d < slab.last_tap; ++d) {
          const int64_t z = plane / depth.output * depth.input + position(depth, slab.first, d);
          for (int64_t h = band.first_tap; h < band.last_tap; ++h) {
            const int64_t start =
                (z * height.input + position(height, band.first, h)) * width.input;
            for (int64_t w = run.first_tap; w < run.last_tap; ++w) {
              taps[count++] = {(start + position(width, run.first, w)) * channels,
                               ((d * height.kernel + h) * width.kernel + w) * channels};
            }
          }
        }
        const int64_t divisor =
            counts_padding_ ? slab.padded_taps * band.padded_taps * run.padded_taps : count;
        Windows windows{.x = frame.at(0),
                        .x_step = width.stride * channels,
                        .taps = taps,
                        .tap_count = count,
                        .divisor = static_cast<float>(std::max<int64_t>(divisor, 1)),
                        .pixels = run.count,
                        .channels = channels,
                        .first_inside = -position(width, run.first, 0),
                        .last_inside = width.input - position(width, run.first, 0)};
        apply(windows, line * width.output + run.first, thread);
      }
    });
  }

 private:
  ImageWindow window_;
  bool counts_padding_, slides_;
  int64_t group_size_;
  BudgetedVector<Run> runs_;
};

template <DType dtype, WindowRoutines::Apply WindowRoutines::* routine>
bool bind_pool(Binder& binder) {
  const View x = binder.input(0);
  if (x.dtype != dtype || x.rank() > 5 || x.rank() < 3 || binder.node().outputs.size() > 1)
    return false;
  const ImageWindow window(binder.attributes(), x.shape,
                           binder.attributes().get<Ints>("kernel_shape"));
  const Sweep sweep(window, binder.attributes().flag("count_include_pad"));
  const Ints order = channels_last(x.rank());
  binder.emit({.kernel = "pool",
               .reads = {binder.dense_input(0, order)},
               .writes = {binder.output(0, order)},
               .workspace = sweep.workspace(),
               .flops = sweep.operations(),
               .run = [sweep](const Frame& frame) {
                 sweep.run(frame, [&](Windows& windows, int64_t pixel, int) {
                   windows.y = frame.at<char>(1) + pixel * windows.channels * size_of(dtype);
                   (routines<WindowRoutines>().*routine)(windows);
                 });
               }});
  return true;
}

const Registration registered({
    .kernels = {{"MaxPool", bind_pool<DType::UInt8, &WindowRoutines::maximum_of_bytes>, 1},
                {"MaxPool", bind_pool<DType::Float32, &WindowRoutines::maximum>},
                {"AveragePool", bind_pool<DType::Float32, &WindowRoutines::average>}},
});

// Constant filters as `Windows` wants them: by set, tap and channel.
Tensor by_set_and_tap(const Tensor& filters) {
  const int64_t channels = filters.shape[0];
  const int64_t size = filters.shape[1];
  const int64_t taps = filters.count() / (channels * size);
  Tensor result = Tensor::empty(DType::Float32, {size, taps, channels});
  float* to = result.as<float>();
  for (int64_t set = 0; set < size; ++set) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t c = 0; c < channels; ++c)
        *to++ = filters.as<float>()[(c * size + ((c ^ set) & (size - 1))) * taps + tap];
    }
  }
  return result;
}

}  // namespace

bool has_small_groups(const Shape& weights, int64_t groups) {
  const int64_t size = weights[1];
  // Narrower vectors have no quick permutation.
  return padded(1) >= 8 && groups > 1 && (size == 2 || size == 4 || size == 8) &&
         weights[0] % size == 0 && weights[0] / size == groups;
}

void emit_depthwise(Binder& binder, const ImageWindow& window, Epilogue::Result result) {
  const Ints order = channels_last(window.rank);
  // Filters go innermost.
  Ints weight_order = order;
  std::swap(weight_order.front(), weight_order.back());
  const Tensor& constant = binder.in(1).constant;
  const View weights =
      constant ? binder.constant(by_set_and_tap(constant)) : binder.dense_input(1, weight_order);
  const auto& all = routines<WindowRoutines>();
  const View x = binder.dense_input(0, order);
  const bool of_bytes = x.dtype == DType::UInt8;
  const int64_t group_size = constant ? constant.shape[1] : 1;
  const WindowRoutines::Convolution& kernels = of_bytes         ? all.bytes
                                               : group_size > 1 ? all.groups
                                                                : all.floats;
  const WindowAxis& width = window.axes[2];
  const auto slide =
      width.dilation == 1 && width.input > 0 ? kernels.slide(width.kernel, width.stride) : nullptr;
  const Sweep sweep(window, false, slide != nullptr, group_size);
  const int64_t sums =
      of_bytes ? longest_run(window, slide != nullptr) * window.channels + padded(1) : 0;
  Launch launch{.kernel = of_bytes         ? "integer-depthwise"
                          : group_size > 1 ? "small-groups"
                                           : "depthwise",
                .reads = {x, weights},
                .workspace = sweep.workspace() + sums * sizeof(float),
                .flops = 2 * sweep.operations()};
  result.shape = window.output_shape(window.channels);
  result.order = order;
  result.columns = window.channels;
  const Epilogue epilogue(binder, launch, result);
  launch.run = [sweep, epilogue, group_size, per_set = weights.count() / group_size,
                convolve = slide != nullptr ? slide : kernels.any](const Frame& frame) {
    sweep.run(frame, [&](Windows& windows, int64_t pixel, int thread) {
      windows.weights = frame.at(1);
      windows.group_size = group_size;
      windows.weights_per_set = per_set;
      windows.y = epilogue.result(frame, pixel);
      windows.sums = frame.scratch(thread) + sweep.workspace() / sizeof(float);
      windows.post_ops = epilogue.post_ops(frame, pixel, 0);
      convolve(windows);
      epilogue.complete(frame, pixel, 0, windows.pixels, windows.channels);
    });
  };
  epilogue.emit(binder, std::move(launch));
}

}  // namespace graphkiln::cpu
