#include "backends/device/launches.h"

#include <algorithm>
#include <array>
#include <bit>

namespace graphkiln::device {
namespace {

// Recordings hold addresses, so a stretch needs one for each set. This bounds those of dead sets.
constexpr size_t kMostVariants = 16;
constexpr uint64_t kCopies = uint64_t{1} << 63;  // sets their signatures apart from calls'
constexpr int kReplaysThatPay = 4;               // for the cost of recording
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

// All that a prepared operator depends on.
std::string description_of(const char* name, int slot, const std::vector<Argument>& arguments) {
  std::string text = cat(name, " ", slot, " ");
  const auto add = [&](const auto* items, int64_t count) {
    if (items != nullptr) text.append(reinterpret_cast<const char*>(items), count * sizeof(*items));
  };
  for (const Argument& argument : arguments) {
    const gk_argument a = encode(argument);
    const std::array<int64_t, 4> head{a.kind, a.dtype, a.integer, std::bit_cast<int64_t>(a.real)};
    add(head.data(), std::ssize(head));
    add(a.values, a.integer);
    add(a.strides, a.integer);
    if (a.text != nullptr) text.append(a.text).push_back('\0');
  }
  return text;
}

// The signatures and addresses of steps, which settle the work that they queue.
using Fingerprint = std::vector<uint64_t>;

Fingerprint fingerprint_of(std::span<const Step> steps, std::span<std::byte* const> bases) {
  Fingerprint numbers;
  numbers.reserve(4 * steps.size());
  for (const Step& step : steps) {
    numbers.push_back(step.signature);
    for (const auto& [buffer, offset] : step.operands)
      numbers.push_back(reinterpret_cast<uintptr_t>(bases[buffer]) + offset);
  }
  return numbers;
}

struct Stretch {
  std::optional<Queue::Recording> recording;
  int runs = 0;      // since the recording was made or lost
  int patience = 1;  // the runs to let pass before recording. It doubles when that was in vain

  void start_over(bool has_paid) {
    *this = {.patience = has_paid ? 1 : std::min(2 * patience, kMostPatience)};
  }
};
using Recordings = std::map<const Step*, std::map<Fingerprint, Stretch>>;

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
  Launch launch{.kernel = name, .writes = std::move(results)};
  for (const Argument& argument : arguments) {
    if (const auto* view = std::get_if<View>(&argument)) launch.reads.push_back(*view);
  }
  arguments.insert(arguments.end(), launch.writes.begin(), launch.writes.end());
  const auto call = queue.call_for(description_of(name, slot, arguments));
  if (queue.is_recordable(name, slot)) launch.signature = call->serial;
  launch.run = [&queue, name, slot, arguments = std::move(arguments), call](const Frame& frame) {
    const auto held = queue.hold();
    if (!call->prepared) {
      std::vector<gk_argument> encoded(arguments.size());
      std::ranges::transform(arguments, encoded.begin(), encode);
      queue.prepare(*call, name, slot, encoded, frame.operands);
    }
    queue.launch(*call, frame.operands);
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
          .signature = rows == 1 ? kCopies | length * size : 0,
          .run = [=, &queue](const Frame& frame) {
            for (int64_t row = 0; row < rows; ++row) {
              queue.copy(GK_ON_DEVICE, frame.at<std::byte>(1) + offset_of(to, row, axes) * size,
                         frame.at<std::byte>(0) + offset_of(from, row, axes) * size, length * size);
            }
          }};
}

void run_segment(const Queue& queue, const Segment& segment, std::span<std::byte* const> bases,
                 FunctionRef<void(std::span<const Step>)> launch) {
  for (auto begin = segment.steps.begin(); begin != segment.steps.end();) {
    const auto end = std::find_if(begin, segment.steps.end(), [&](const Step& step) {
      return (step.signature == 0) != (begin->signature == 0);
    });
    const std::span<const Step> steps(std::exchange(begin, end), end);
    if (steps[0].signature == 0 || steps.size() == 1) {
      launch(steps);
      continue;
    }
    const auto held = queue.hold();
    if (!segment.recordings) segment.recordings = std::make_shared<Recordings>();
    auto& variants = (*static_cast<Recordings*>(segment.recordings.get()))[steps.data()];
    if (variants.size() > kMostVariants) variants.clear();
    run_stretch(queue, variants[fingerprint_of(steps, bases)], [&] { launch(steps); });
  }
}

}  // namespace graphkiln::device
