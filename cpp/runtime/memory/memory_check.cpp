#include "runtime/memory/memory_check.h"

#include <algorithm>
#include <cstdlib>

#include "base/function_ref.h"

namespace graphkiln {
namespace {

constexpr size_t kMargin = 256;
constexpr std::byte kPoison{0xff};  // NaN in float16, float32 and float64
constexpr std::byte kFence{0xa5};

void for_guarded(const Segment& segment, const Step& step, FunctionRef<void(int)> visit) {
  const auto offer = [&](int index) {
    if (index < 0) return;
    const Buffer& buffer = segment.buffers[index];
    const bool ours = buffer.home == Buffer::Home::Arena || buffer.home == Buffer::Home::Heap;
    if (ours && is_plain(buffer.dtype)) visit(index);
  };
  for (const Step::Operand& operand : step.operands) offer(operand.buffer);
  offer(step.workspace);
}

}  // namespace

size_t margin_from_environment() {
  const char* setting = std::getenv("GRAPHKILN_CHECK_MEMORY");
  const std::string_view text = setting != nullptr ? setting : "";
  return text.empty() || text == "0" ? 0 : kMargin;
}

void prepare_buffers(const Segment& segment, int now, std::span<std::byte* const> bases) {
  for_guarded(segment, segment.steps[now], [&](int index) {
    const Buffer& buffer = segment.buffers[index];
    if (buffer.first != now || buffer.in_place_of >= 0) return;
    std::fill_n(bases[index] - segment.margin, segment.margin, kFence);
    std::fill_n(bases[index], buffer.bytes(), kPoison);
    std::fill_n(bases[index] + buffer.bytes(), segment.margin, kFence);
  });
}

void check_buffers(const Segment& segment, int now, std::span<std::byte* const> bases) {
  const Step& step = segment.steps[now];
  const auto intact = [&](const std::byte* margin) {
    return std::all_of(margin, margin + segment.margin, [](std::byte b) { return b == kFence; });
  };
  for_guarded(segment, step, [&](int index) {
    const Buffer& buffer = segment.buffers[index];
    const bool before = intact(bases[index] - segment.margin);
    if (!before || !intact(bases[index] + buffer.bytes())) {
      raise(Fault::Resource, cat("the kernel ", quote(step.kernel), " wrote ",
                                 before ? "past the end" : "before the start", " of a buffer of ",
                                 buffer.bytes(), " bytes"));
    }
    const bool inherited = std::ranges::any_of(step.operands, [&](const Step::Operand& other) {
      return other.buffer >= 0 && segment.buffers[other.buffer].in_place_of == index;
    });
    if (buffer.home == Buffer::Home::Arena && buffer.last == now && !inherited)
      std::fill_n(bases[index], buffer.bytes(), kPoison);
  });
}

}  // namespace graphkiln
