#include "runtime/execute/program.h"

#include <algorithm>
#include <chrono>

#include "base/system/budget.h"
#include "base/system/cancellation.h"
#include "ops/core/inference.h"
#include "runtime/memory/memory_check.h"

namespace graphkiln {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void run_timed(const Step& step, const Frame& frame, std::vector<StepTiming>& profile) {
  const auto start = Clock::now();
  const size_t first_nested = profile.size();
  (*step.run)(frame);
  double seconds = seconds_since(start);
  for (size_t i = first_nested; i < profile.size(); ++i) seconds -= profile[i].seconds;
  profile.push_back({step.node->origin, std::string(step.kernel), seconds, step.flops, step.traffic,
                     step.micro_kernel, step.inner_axis});
}

// Refuses a segment as a whole, before any of it is allocated.
void check_budget(const Budget& budget, const Segment& segment, Arena& arena, ArenaPool& pool,
                  std::span<std::byte* const> placed) {
  int64_t bytes = 0;
  for (size_t i = 0; i < placed.size(); ++i) {
    const Buffer& buffer = segment.buffers[i];
    if (buffer.home == Buffer::Home::Heap && !buffer.on_device && placed[i] == nullptr)
      bytes = checked_add(bytes, static_cast<int64_t>(buffer.bytes()));
  }
  if (arena.bytes < segment.arena_bytes || !budget.has_room(bytes)) arena.memory.reset();
  const size_t needed = bytes + (arena.memory ? 0 : segment.arena_bytes);
  if (!budget.has_room(needed)) pool.trim();
  budget.expect_room(needed);
}

// The results of a body that its node only hands on.
RequestedOutputs handed_on(const Node& node, const Graph& body) {
  const auto own = std::ssize(node.inputs) - node.attributes.integer("captures", 0);
  int64_t first = 0;
  int64_t end = 0;
  if (node.type == "If") end = std::ssize(body.outputs());
  if (node.type == "Scan") end = own - node.attributes.get<int64_t>("num_scan_inputs");
  if (node.type == "Loop") std::tie(first, end) = std::pair(1, own - 1);
  RequestedOutputs requested;
  for (int64_t i = first; i < end; ++i) requested.resident.push_back(i);
  return requested;
}

}  // namespace

struct Program::Run {
  const RunOptions& options;
  std::vector<Slot> slots;
  Arena arena;
  // Per buffer of the segment at hand.
  std::vector<std::byte*> bases;
  std::vector<std::shared_ptr<void>> owners;
};

Program::Program(std::shared_ptr<const Graph> graph, Setting setting,
                 const RequestedOutputs& requested)
    : graph_(std::move(graph)),
      setting_(std::move(setting)),
      device_(setting_.backend->device()),
      schedule_(*graph_, requested),
      plans_(schedule_, *setting_.backend, setting_.margin) {
  for (const Schedule::Entry& entry : schedule_.entries) {
    for (const Graph* body : entry.node->bodies()) {
      bodies_[body] = std::make_unique<Program>(std::shared_ptr<const Graph>(graph_, body),
                                                setting_, handed_on(*entry.node, *body));
    }
  }
}

void Program::trim() const {
  plans_.clear();
  for (const auto& [graph, body] : bodies_) body->trim();
}

void Program::place_buffers(const Segment& segment, Run& run) const {
  auto& [options, slots, arena, bases, owners] = run;
  bases.assign(segment.buffers.size(), nullptr);
  owners.resize(segment.buffers.size());
  // A slot that is filled before its value is computed holds the caller's destination.
  for (const Segment::Export& result : segment.exports) {
    const Tensor& destination = slots[result.slot].tensor;
    const Buffer& buffer = segment.buffers[result.view.buffer];
    if (destination.dtype == buffer.dtype && destination.shape == result.view.shape &&
        buffer.home == Buffer::Home::Heap && buffer.count == destination.count() &&
        segment.margin == 0 && buffer.alignment == 0 && !buffer.on_device)
      bases[result.view.buffer] = destination.at(0);
  }
  if (const Budget* budget = run_context().budget)
    check_budget(*budget, segment, arena, *setting_.pool, bases);
  arena.fit(segment, device_);
  const std::array<void*, 2> arenas{arena.memory.get(), arena.device_memory.get()};
  for (size_t i = 0; i < bases.size(); ++i) {
    const Buffer& buffer = segment.buffers[i];
    switch (buffer.home) {
      case Buffer::Home::Arena:
        bases[i] = aligned(static_cast<std::byte*>(arenas[buffer.on_device]) + buffer.offset,
                           buffer.alignment);
        break;
      case Buffer::Home::Constant: bases[i] = static_cast<std::byte*>(buffer.constant.data); break;
      case Buffer::Home::Slot:
        bases[i] = static_cast<std::byte*>(slots[buffer.slot].tensor.data);
        owners[i] = slots[buffer.slot].tensor.owner;
        break;
      case Buffer::Home::Heap:
        if (bases[i] != nullptr) break;
        if (buffer.on_device) {
          owners[i] = setting_.pool->allocate_on(*device_, buffer.bytes());
          bases[i] = static_cast<std::byte*>(owners[i].get());
          break;
        }
        const bool plain = is_plain(buffer.dtype);
        const size_t margin = plain ? segment.margin : 0;
        owners[i] =
            plain ? setting_.pool->allocate_result(buffer.bytes() + buffer.slack() + 2 * margin)
                  : Tensor::empty(buffer.dtype, {buffer.count}).owner;
        bases[i] = aligned(static_cast<std::byte*>(owners[i].get()) + margin, buffer.alignment);
    }
  }
}

void Program::execute(const Segment& segment, Run& run) const {
  place_buffers(segment, run);
  const RunOptions& options = run.options;
  const std::span<std::byte* const> bases = run.bases;
  const Call::RunBody run_body = [&](const Graph& body, std::vector<Tensor> inputs) {
    return bodies_.at(&body)->run_as_body(std::move(inputs), options);
  };
  std::vector<void*> operands;
  operands.reserve(16);
  int now = 0;
  const auto launch = [&](std::span<const Step> steps) {
    for (const Step& step : steps) {
      check_cancelled();
      operands.clear();
      for (const auto& [buffer, offset] : step.operands)
        operands.push_back(buffer >= 0 ? bases[buffer] + offset : nullptr);
      const auto owner = [&](size_t operand) {
        const int index = step.operands[operand].buffer;
        const Buffer& buffer = segment.buffers[index];
        if (buffer.home == Buffer::Home::Arena) return run.arena.memory;
        return buffer.constant ? buffer.constant.owner : run.owners[index];
      };
      const Frame frame{operands.data(),
                        step.workspace >= 0 ? bases[step.workspace] : nullptr,
                        step.workspace_bytes,
                        run.slots.data(),
                        &run_body,
                        owner,
                        options.undo};
      try {
        if (segment.margin > 0) prepare_buffers(segment, now, bases);
        options.profile != nullptr ? run_timed(step, frame, *options.profile) : (*step.run)(frame);
        if (segment.margin > 0) check_buffers(segment, now++, bases);
      } catch (const Error& error) {
        throw blame(*step.node, error);
      }
    }
  };
  if (device_ == nullptr) {
    launch(segment.steps);
  } else {
    device_->run(segment, bases, options.profile != nullptr, launch);
  }

  for (const auto& [slot, view, capacity, known] : segment.exports) {
    const Tensor& constant = segment.buffers[view.buffer].constant;
    std::byte* data = bases[view.buffer] + view.start * static_cast<int64_t>(size_of(view.dtype));
    run.slots[slot] = {
        {view.dtype, view.shape, data, constant ? constant.owner : run.owners[view.buffer]},
        known,
        capacity};
  }
  for (const int slot : segment.expired) run.slots[slot] = {};
  run.owners.clear();
}

// Reports the segment that starts at `begin`. Returns whether the plan is then complete.
bool Program::report(size_t begin, const Run& run) const {
  std::vector<SegmentReport>& plan = *run.options.plan;
  const auto is_this = [&](const SegmentReport& other) {
    return other.schedule == &schedule_ && other.begin == begin;
  };
  if (std::ranges::any_of(plan, is_this)) return false;
  const Segment segment = Binder::bind(schedule_, begin, run.slots, *setting_.backend, 0);
  plan.push_back(report_on(segment, schedule_, begin, run.options.depth));
  return run.options.depth == 0 && segment.end == schedule_.entries.size() &&
         std::ranges::all_of(segment.steps, [](const Step& s) { return s.node->bodies().empty(); });
}

std::vector<Slot> Program::run(std::vector<Slot> inputs, const RunOptions& options,
                               std::span<const Tensor> destinations) const {
  require(inputs.size() == schedule_.inputs.size(), "its graph takes ", schedule_.inputs.size(),
          " inputs, but is given ", inputs.size());
  check_cancelled();  // A body may have no steps.
  Run run{options, std::vector<Slot>(schedule_.values.size()), setting_.pool->take_arena()};
  for (size_t i = 0; i < inputs.size(); ++i) run.slots[schedule_.inputs[i]] = std::move(inputs[i]);
  for (size_t i = 0; i < destinations.size(); ++i) {
    const int slot = schedule_.outputs[i];
    if (destinations[i] && slot >= 0 && schedule_.values[slot]->producer != nullptr)
      run.slots[slot].tensor = destinations[i];
  }

  for (size_t next = 0; next < schedule_.entries.size();) {
    if (options.plan != nullptr && report(next, run)) break;
    const auto start = options.binding_seconds != nullptr ? Clock::now() : Clock::time_point{};
    PlanCache::Lease lease = plans_.borrow(next, run.slots);
    if (options.binding_seconds != nullptr) *options.binding_seconds += seconds_since(start);
    execute(lease.segment(), run);
    next = lease.segment().end;
    plans_.give_back(std::move(lease));
  }
  setting_.pool->return_arena(std::move(run.arena));

  inputs.clear();
  std::vector<Slot> outputs = std::move(inputs);
  outputs.resize(schedule_.outputs.size());
  // Probes go first, since they may be outputs too.
  for (size_t i = outputs.size(); i-- > 0;) {
    const int slot = schedule_.outputs[i];
    if (slot < 0) continue;
    const Value& value = *schedule_.values[slot];
    if (value.producer == nullptr && value.constant()) {
      outputs[i].tensor = value.constant();
    } else if (value.exposures > 1 || i >= graph_->outputs().size()) {
      outputs[i] = run.slots[slot];
    } else {
      outputs[i] = std::move(run.slots[slot]);
    }
    if (device_ != nullptr && !schedule_.resident[i] && Device::of(outputs[i].tensor) != nullptr)
      outputs[i] = {outputs[i].copy()};
  }
  return outputs;
}

std::vector<Tensor> Program::run_as_body(std::vector<Tensor> inputs, RunOptions options) const {
  std::vector<Slot> slots(inputs.size());
  for (size_t i = 0; i < slots.size(); ++i) slots[i].tensor = std::move(inputs[i]);
  ++options.depth;
  slots = run(std::move(slots), options);
  std::vector<Tensor> outputs(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) outputs[i] = std::move(slots[i].tensor);
  return outputs;
}

}  // namespace graphkiln
