#include "backends/device/launches.h"

#include <algorithm>

namespace graphkiln::device {
namespace {

// Recordings hold addresses, so each arena needs its own. This bounds those of dead arenas.
constexpr size_t kMostArenas = 16;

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
  int runs = 0;
  std::shared_ptr<gk_recording> recording;
};
using Recordings = std::map<const void*, std::map<const Step*, Stretch>>;

// Null if the device cannot record these steps. Nothing has run either way.
std::shared_ptr<gk_recording> record(const Queue& queue, FunctionRef<void()> launch) {
  if (queue.attempt(&gk_plugin::begin_recording) != nullptr) return nullptr;
  const auto end = [&]() -> std::shared_ptr<gk_recording> {
    gk_recording* recording = nullptr;
    if (queue.attempt(&gk_plugin::end_recording, &recording) != nullptr) return nullptr;
    return queue.own(recording, &gk_plugin::forget);
  };
  try {
    launch();
  } catch (const Error&) {
    end();
    return nullptr;  // if recording was not the cause, it recurs when they are launched
  } catch (const std::exception&) {
    end();
    throw;  // Ctrl-C would not recur
  }
  return end();
}

void run_stretch(const Queue& queue, Stretch& stretch, FunctionRef<void()> launch) {
  if (stretch.runs == 1) stretch.recording = record(queue, launch);
  stretch.recording ? queue.ask(&gk_plugin::replay, stretch.recording.get()) : launch();
  stretch.runs = std::min(stretch.runs + 1, 2);
}

}  // namespace

Launch operator_launch(const Queue& queue, const char* name, int slot,
                       std::vector<Argument> arguments, std::vector<View> results) {
  // The other slots call into ATen, whose own temporaries would not outlive a recording.
  Launch launch{.kernel = name, .writes = std::move(results), .recordable = slot == 0};
  for (const Argument& argument : arguments) {
    if (const auto* view = std::get_if<View>(&argument)) launch.reads.push_back(*view);
  }
  arguments.insert(arguments.end(), launch.writes.begin(), launch.writes.end());
  launch.run = [&queue, name, slot, arguments = std::move(arguments),
                call = std::shared_ptr<gk_call>()](const Frame& frame) mutable {
    const auto held = queue.hold();
    if (!call) {
      std::vector<gk_argument> encoded(arguments.size());
      std::ranges::transform(arguments, encoded.begin(), encode);
      gk_call* made = nullptr;
      queue.ask(&gk_plugin::prepare, name, slot, encoded.data(), encoded.size(), frame.operands,
                &made);
      call = queue.own(made, &gk_plugin::discard);
    }
    queue.ask(&gk_plugin::launch, call.get(), frame.operands);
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
              queue.ask(&gk_plugin::copy, GK_ON_DEVICE,
                        frame.at<std::byte>(1) + offset_of(to, row, axes) * size,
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
