#include "runtime/program.h"

#include <algorithm>
#include <chrono>

#include "base/memory.h"
#include "ops/inference.h"

namespace graphkiln {
namespace {

constexpr size_t kMostBindings = 16;

bool fits(const Segment& segment, std::span<const Slot> slots) {
  return std::ranges::all_of(segment.guards, [&](const Segment::Guard& guard) {
    const Tensor& tensor = slots[guard.slot].tensor;
    if (guard.contents) return identical(tensor, guard.contents);
    return tensor.dtype == guard.dtype && tensor.shape == guard.shape;
  });
}

void run_timed(const Step& step, const Frame& frame, std::vector<StepTiming>& profile) {
  const auto start = std::chrono::steady_clock::now();
  const size_t first_nested = profile.size();
  step.run(frame);
  double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  for (size_t i = first_nested; i < profile.size(); ++i) seconds -= profile[i].seconds;
  profile.push_back(
      {step.node->origin, std::string(step.kernel), seconds, step.flops, step.traffic});
}

}  // namespace

Program::Program(std::shared_ptr<const Graph> graph, std::shared_ptr<const Backend> backend)
    : graph_(std::move(graph)),
      backend_(std::move(backend)),
      device_(backend_->device()),
      schedule_(*graph_) {
  for (const Node& node : graph_->nodes) {
    for (const Graph* body : node.bodies()) {
      bodies_[body] =
          std::make_unique<Program>(std::shared_ptr<const Graph>(graph_, body), backend_);
    }
  }
}

std::shared_ptr<const Segment> Program::segment_at(size_t begin,
                                                   std::span<const Slot> slots) const {
  const std::scoped_lock lock(mutex_);
  auto& bindings = segments_[begin];
  auto found =
      std::ranges::find_if(bindings, [&](const auto& segment) { return fits(*segment, slots); });
  if (found == bindings.end()) {
    auto segment =
        std::make_shared<const Segment>(Binder::bind(schedule_, begin, slots, *backend_));
    if (bindings.size() == kMostBindings) bindings.pop_back();
    found = bindings.insert(bindings.end(), std::move(segment));
  }
  std::rotate(bindings.begin(), found, found + 1);
  return bindings.front();
}

void Program::execute(const Segment& segment, Arena& arena, std::span<Slot> slots,
                      const RunOptions& options) const {
  if (!arena.memory || arena.bytes < segment.arena_bytes) {
    // Untouched pages cost nothing, and the slack saves a growing shape from mapping each time.
    const size_t bytes = segment.arena_bytes + segment.arena_bytes / 4;
    arena.memory.reset();
    arena.memory = allocate_pages(bytes);
    arena.bytes = bytes;
  }
  if (arena.device_bytes < segment.device_arena_bytes) {
    arena.device_memory.reset();
    arena.device_memory = device_->allocate(segment.device_arena_bytes);
    arena.device_bytes = segment.device_arena_bytes;
  }
  const std::array<void*, 2> arenas{arena.memory.get(), arena.device_memory.get()};
  std::vector<std::byte*> bases(segment.buffers.size());
  std::vector<std::shared_ptr<void>> owners(segment.buffers.size());
  for (size_t i = 0; i < bases.size(); ++i) {
    const Buffer& buffer = segment.buffers[i];
    switch (buffer.home) {
      case Buffer::Home::Arena:
        bases[i] = static_cast<std::byte*>(arenas[buffer.on_device]) + buffer.offset;
        break;
      case Buffer::Home::Constant: bases[i] = static_cast<std::byte*>(buffer.constant.data); break;
      case Buffer::Home::Slot:
        bases[i] = static_cast<std::byte*>(slots[buffer.slot].tensor.data);
        owners[i] = slots[buffer.slot].tensor.owner;
        break;
      case Buffer::Home::Heap:
        owners[i] = Tensor::empty(buffer.dtype, {buffer.count}).owner;
        bases[i] = static_cast<std::byte*>(owners[i].get());
    }
  }

  const Call::RunBody run_body = [&](const Graph& body, std::vector<Tensor> inputs) {
    return bodies_.at(&body)->run(std::move(inputs), options);
  };
  std::vector<void*> operands;
  const auto launch = [&](std::span<const Step> steps) {
    for (const Step& step : steps) {
      operands.clear();
      for (const auto& [buffer, offset] : step.operands)
        operands.push_back(buffer >= 0 ? bases[buffer] + offset : nullptr);
      const Frame frame{operands.data(), step.workspace >= 0 ? bases[step.workspace] : nullptr,
                        step.workspace_bytes, slots.data(), &run_body};
      try {
        options.profile != nullptr ? run_timed(step, frame, *options.profile) : step.run(frame);
      } catch (const Error& error) {
        throw blame(*step.node, error);
      }
    }
  };
  if (device_ == nullptr) {
    launch(segment.steps);
  } else {
    device_->run(segment, arena.device_memory.get(), options.profile != nullptr, launch);
  }

  for (const auto& [slot, view, known] : segment.exports) {
    const Tensor& constant = segment.buffers[view.buffer].constant;
    std::byte* data = bases[view.buffer] + view.start * static_cast<int64_t>(size_of(view.dtype));
    slots[slot] = {{view.dtype, view.shape, data, constant ? constant.owner : owners[view.buffer]},
                   known};
  }
  for (const int slot : segment.expired) slots[slot] = {};
}

std::vector<Tensor> Program::run(std::vector<Tensor> inputs, const RunOptions& options) const {
  require(inputs.size() == schedule_.inputs.size(), "its graph takes ", schedule_.inputs.size(),
          " inputs, but is given ", inputs.size());
  std::vector<Slot> slots(schedule_.values.size());
  for (size_t i = 0; i < inputs.size(); ++i)
    slots[schedule_.inputs[i]].tensor = std::move(inputs[i]);

  Arena arena;
  if (const std::scoped_lock lock(mutex_); !idle_arenas_.empty()) {
    arena = std::move(idle_arenas_.back());
    idle_arenas_.pop_back();
  }
  for (size_t next = 0; next < schedule_.entries.size();) {
    const auto segment = segment_at(next, slots);
    execute(*segment, arena, slots, options);
    next = segment->end;
  }
  {
    const std::scoped_lock lock(mutex_);
    idle_arenas_.push_back(std::move(arena));
  }

  std::vector<Tensor> outputs;
  outputs.reserve(schedule_.outputs.size());
  for (const int slot : schedule_.outputs) {
    const Value& value = *schedule_.values[slot];
    outputs.push_back(value.producer == nullptr && value.constant() ? value.constant()
                                                                    : slots[slot].tensor);
  }
  return outputs;
}

}  // namespace graphkiln
