#pragma once

#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "backends/device/queue.h"
#include "base/function_ref.h"
#include "runtime/bind/binder.h"

namespace graphkiln::device {

// An operator's argument; the first kind is an absent one.
using Argument = std::variant<std::monostate, View, int64_t, double, Ints, const char*>;

// The step that runs an operator. Equal calls share one, which is prepared when it first runs.
Launch operator_launch(const Queue& queue, const char* name, int slot,
                       std::vector<Argument> arguments, std::vector<View> results);

// The step that copies without any operator, one contiguous row at a time.
Launch row_copy_launch(const Queue& queue, const View& from, const View& to);

// Launches a segment's steps. Where the device can, each stretch of recordable steps is recorded
// the second time that it runs on the same addresses, and replayed while that recording is good.
void run_segment(const Queue& queue, const Segment& segment, std::span<std::byte* const> bases,
                 FunctionRef<void(std::span<const Step>)> launch);

}  // namespace graphkiln::device
