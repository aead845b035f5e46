#include "backends/device/launches.h"

#include <algorithm>

namespace graphkiln::device {
namespace {

// Recordings hold addresses, so each arena needs its own. This bounds those of dead arenas.
constexpr size_t kMostArenas = 16;
constexpr int kReplaysThatPay = 4;  // for the cost of recording
constexpr int kMostPatience = 64;

gk_argument encode(const Argument& argument) {
  if (const auto* view = std::get_if<View>(&argument)) {
    return {.kind = GK_TENSOR,
            .dtype = static_cast<int32_t>(view->dtype),
            .integer = std::ssize(view->shape),
            .values = view->shape.data(),
            .strides = view->strides.data()};
  }
  if (const auto* list = std::get_if<Ints>(&argument)) {
    return {.kind = GK_INTEGERS, .integer = std::ssize(*list), .values = list->data()};
  }
  if (const auto* n = std::get_if<int64_t>(&argument)) return {.kind = GK_INTEGER, .integer = *n};
  if (const auto* x = std::get_if<double>(&argument)) return {.kind = GK_REAL, .real = *x};
  if (const auto* s = std::get_if<const char*>(&argument)) return {.kind = GK_TEXT, .text = *s};
  return {.kind = GK_ABSENT};
}

struct Stretch {
  std::optional<Queue::Recording> recording;
  int runs = 0;      // since the recording was made or lost
  int patience = 1;  // the runs to let pass before recording. It doubles when that was in vain

  void start_over(bool has_paid) {
    *this = {.patience = has_paid ? 1 : std::min(2 * patience, kMostPatience)};
  }
};
using Recordings = std::map<const void*, std::map<const Step*, Stretch>>;

void run_stretch(const Queue& queue, Stretch& stretch, FunctionRef<void()> launch) {
  if (stretch.recording) {
    if (queue.replay(*stretch.recording)) {
      stretch.runs = std::min(stretch.runs + 1, kReplaysThatPay);
      return;
    }
    stretch.start_over(stretch.runs == kReplaysThatPay);
  }
  if (stretch.runs < stretch.patience) {
    launch();
    ++stretch.runs;
    return;
  }
  stretch.recording = queue.run_and_record(launch);
  stretch.runs = 0;
  if (!stretch.recording) stretch.start_over(false);
}

}  // namespace

Launch operator_launch(const Queue& queue, const char* name, int slot,
                       std::vector<Argument> arguments, std::vector<View> results) {
  Launch launch{
      .kernel = name, .writes = std::move(results), .recordable = queue.is_recordable(name, slot)};
  for (const Argument& argument : arguments) {
    if (const auto* view = std::get_if<View>(&argument)) launch.reads.push_back(*view);
  }
  arguments.insert(arguments.end(), launch.writes.begin(), launch.writes.end());
  launch.run = [&queue, name, slot, arguments = std::move(arguments),
                call = Queue::Call()](const Frame& frame) mutable {
    const auto held = queue.hold();
    if (!call.prepared) {
      std::vector<gk_argument> encoded(arguments.size());
      std::ranges::transform(arguments, encoded.begin(), encode);
      call = queue.prepare(name, slot, encoded, frame.operands);
    }
    queue.launch(call, frame.operands);
  };
  return launch;
}

Launch row_copy_launch(const Queue& queue, const View& from, const View& to) {
  const bool contiguous = from.strides.back() == 1 && to.strides.back() == 1;
  const int64_t length = contiguous ? from.shape.back() : 1;
  const int64_t rows = from.count() / length;
  const size_t axes = from.rank() - (contiguous ? 1 : 0);
  const auto size = static_cast<int64_t>(size_of(from.dtype));
  return {.kernel = "Memcpy",
          .reads = {from},
          .writes = {to},
          .recordable = rows == 1,
          .run = [=, &queue](const Frame& frame) {
            for (int64_t row = 0; row < rows; ++row) {
              queue.copy(GK_ON_DEVICE, frame.at<std::byte>(1) + offset_of(to, row, axes) * size,
                         frame.at<std::byte>(0) + offset_of(from, row, axes) * size, length * size);
            }
          }};
}

void run_segment(const Queue& queue, const Segment& segment, const void* arena,
                 FunctionRef<void(std::span<const Step>)> launch) {
  for (auto begin = segment.steps.begin(); begin != segment.steps.end();) {
    const auto end = std::find_if(begin, segment.steps.end(), [&](const Step& step) {
      return step.recordable != begin->recordable;
    });
    const std::span<const Step> steps(std::exchange(begin, end), end);
    if (!steps[0].recordable || steps.size() == 1) {
      launch(steps);
      continue;
    }
    const auto held = queue.hold();
    if (!segment.recordings) segment.recordings = std::make_shared<Recordings>();
    auto& recordings = *static_cast<Recordings*>(segment.recordings.get());
    if (recordings.size() > kMostArenas) recordings.clear();
    run_stretch(queue, recordings[arena][steps.data()], [&] { launch(steps); });
  }
}

}  // namespace graphkiln::device
