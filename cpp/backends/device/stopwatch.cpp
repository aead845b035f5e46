#include "backends/device/stopwatch.h"

#include <chrono>
#include <cmath>

namespace graphkiln::device {
namespace {

constexpr int64_t kZerosAtOnce = 1 << 20;
constexpr int64_t kAligned = 256;

// Stands in for the bytes of one buffer that the launches touch.
struct Scratch {
  int64_t begin = INT64_MAX, end = 0;
  std::shared_ptr<void> memory;

  void cover(const View& view) {
    const int64_t size = static_cast<int64_t>(size_of(view.dtype));
    begin = std::min(begin, view.start * size / kAligned * kAligned);
    end = std::max(end, (view.start + offset_of(view, view.count() - 1, view.rank()) + 1) * size);
  }

  // Zeros are valid indices, and no slower than other numbers.
  void allocate(const Queue& queue) {
    memory = queue.allocate(end - begin);
    const std::vector<std::byte> zeros(std::min(kZerosAtOnce, end - begin));
    for (int64_t done = begin; done < end; done += kZerosAtOnce) {
      queue.copy(GK_UPLOAD, at(done), zeros.data(), std::min(kZerosAtOnce, end - done));
    }
  }

  void* at(int64_t byte) const { return static_cast<std::byte*>(memory.get()) + (byte - begin); }
};

void for_each_view(const Launch& launch, FunctionRef<void(const View&)> visit) {
  for (const View& view : launch.reads) visit(view);
  for (const View& view : launch.writes) visit(view);
}

}  // namespace

double time_launches(const Queue& queue, std::span<const Launch> launches, int rounds,
                     double hopeless) {
  std::map<int, Scratch> buffers;
  for (const Launch& launch : launches)
    for_each_view(launch, [&](const View& view) { buffers[view.buffer].cover(view); });
  for (auto& [number, scratch] : buffers) scratch.allocate(queue);
  std::vector<std::vector<void*>> addresses;
  for (const Launch& launch : launches) {
    addresses.emplace_back();
    for_each_view(launch, [&](const View& view) {
      const auto size = static_cast<int64_t>(size_of(view.dtype));
      addresses.back().push_back(buffers[view.buffer].at(view.start * size));
    });
  }

  const auto unowned = [](size_t) { return std::shared_ptr<void>(); };
  const auto run = [&] {
    const auto start = std::chrono::steady_clock::now();
    for (size_t i = 0; i < launches.size(); ++i)
      launches[i].run({.operands = addresses[i].data(), .owner = unowned});
    queue.wait();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  // The first round also prepares the operators, so it can only count in their favour.
  double best = run();
  for (int round = 0; round < rounds && (round == 0 || best < hopeless); ++round)
    best = std::min(best, run());
  return best;
}

}  // namespace graphkiln::device
