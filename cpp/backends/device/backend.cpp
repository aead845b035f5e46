#include "backends/device/backend.h"

#include <algorithm>

#include "backends/device/decoding.h"
#include "backends/device/fusion.h"
#include "backends/device/lowering.h"
#include "graph/communication.h"
#include "ops/attention/cache_update.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "optimizer/engine/pattern.h"
#include "optimizer/passes/decompose.h"

namespace graphkiln::device {
namespace {

constexpr size_t kMostNodesNamed = 3;  // for each obstacle

// Whether the binder works the node out from shapes and constants, so that no run computes it.
bool is_settled_at_bind(const Node& node, const std::unordered_set<const Value*>& settled) {
  const auto is_short = [](const Value* value) {
    const auto shape = value->fact.concrete_shape();
    return shape && count_of(*shape) <= Fact::kMostElements && is(value->fact.dtype, Tensors);
  };
  const auto is_known = [&](const Value* value) {
    return value == nullptr || value->constant() || settled.contains(value);
  };
  if (node.type == "Shape" || node.type == "Size") return true;
  return can_evaluate(node) && std::ranges::all_of(node.inputs, is_known) &&
         std::ranges::all_of(node.outputs, is_short);
}

// Control flow is the executor's work, on whatever device its bodies run.
bool only_directs(const Node& node) {
  return node.op->enter != nullptr || node.type == "graphkiln.Fail" || communicates(node.type);
}

void for_each_node(Graph& graph, FunctionRef<void(Node&)> visit) {
  for (Node& node : graph.nodes) {
    for (Graph* body : node.bodies()) for_each_node(*body, visit);
    visit(node);
  }
}

std::string refusal(const std::vector<PluginBackend::Placement>& placements,
                    std::string_view device) {
  std::map<std::string_view, std::vector<std::string_view>> nodes_by_obstacle;
  size_t refused = 0;
  for (const auto& [node, obstacle] : placements) {
    if (obstacle.empty()) continue;
    nodes_by_obstacle[obstacle].push_back(node);
    ++refused;
  }
  std::string text =
      cat(refused, " of ", placements.size(), " nodes cannot run on ", device, ":\n");
  for (const auto& [obstacle, nodes] : nodes_by_obstacle) {
    for (size_t i = 0; i < std::min(nodes.size(), kMostNodesNamed); ++i) {
      text += cat(i == 0 ? "  " : ", ", nodes[i]);
    }
    if (nodes.size() > kMostNodesNamed)
      text += cat(" and ", nodes.size() - kMostNodesNamed, " more");
    text += cat(": ", obstacle, "\n");
  }
  return text + "Pass fallback=\"cpu\" to run these nodes on the CPU.";
}

}  // namespace

void PluginBackend::fuse(Graph& graph) const {
  optimizes_ = true;
  device::fuse(graph, findings_);
}

bool PluginBackend::keeps_whole(const Node& node) const { return can_lower(findings_, node); }

std::string PluginBackend::obstacle_to(const Node& node, const ValueSet& settled) const {
  for (const Value* input : node.inputs) {
    if (input != nullptr && !is_plain(input->fact.dtype)) {
      return cat("a device cannot hold ", input->fact.dtype, " values");
    }
  }
  if (node.op->view != nullptr || caches::is_update(node)) return "";
  const Lowering* lowering = find_lowering(node.type);
  if (lowering == nullptr)
    return cat("Graphkiln cannot express ", node.type, " in InfiniOps operators");
  const Value* setting = node.input(lowering->setting);
  if (setting != nullptr && setting->producer != nullptr && !settled.contains(setting)) {
    return cat("its input ", lowering->setting, " is computed during the run");
  }

  Emitter rehearsal(*queue_, findings_, node, nullptr);
  try {
    follow(*lowering, rehearsal);
  } catch (const Emitter::UnknownRank&) {
    return "";  // its first run will tell
  } catch (const Error& error) {
    if (error.fault() != Fault::Unsupported) throw blame(node, error);
    return error.what();
  }
  std::string needs;
  for (const std::string& what : rehearsal.missing()) {
    needs += cat(needs.empty() ? "it needs InfiniOps' " : "; ", what);
  }
  for (const size_t input : rehearsal.inputs_read()) {
    const Tensor& weight = node.input(input)->constant();
    if (needs.empty() && weight && weight.count() > 0) weights_.push_back(weight);
  }
  return needs;
}

void PluginBackend::place(const Graph& graph) const {
  ValueSet settled;
  const auto bookkeeping = bookkeeping_of(graph);
  for (const Node& node : graph.nodes) {
    for (const Graph* body : node.bodies()) place(*body);
    if (only_directs(node) || node.type == kRounding) {
      on_host_.insert(&node);
    } else if (is_settled_at_bind(node, settled)) {
      settled.insert(node.outputs.begin(), node.outputs.end());
    } else if (bookkeeping.contains(&node)) {
      on_host_.insert(&node);
    } else {
      placements_.push_back({node.origin, obstacle_to(node, settled)});
      if (placements_.back().obstacle.empty()) continue;
      on_host_.insert(&node);
      refused_.insert(&node);
    }
  }
}

// Lets the fallback fuse its nodes and pack their weights. Its rules leave reserved nodes alone.
void PluginBackend::lower_for_fallback(Graph& graph) const {
  constexpr int64_t kForDevice = 2;  // a user's kernel reserves with 1
  for_each_node(graph, [&](Node& node) {
    if (!refused_.contains(&node) && !node.attributes.has(kReserved))
      node.attributes.set(kReserved, kForDevice);
  });
  refused_.clear();
  fallback_->lower(graph);
  const auto earlier = std::exchange(on_host_, {});
  for_each_node(graph, [&](Node& node) {
    if (!node.attributes.has(kReserved) || earlier.contains(&node)) on_host_.insert(&node);
    if (node.attributes.integer(kReserved, 0) == kForDevice) node.attributes.erase(kReserved);
  });
}

void PluginBackend::lower(Graph& graph) const {
  // The binder writes to a cache itself, but does not slide a window.
  decompose(graph,
            [](const Node& node) { return !caches::is_update(node) || node.outputs.size() == 1; });
  prepare_caches(graph, findings_);
  place(graph);
  if (!refused_.empty() && !fallback_) unsupported(refusal(placements_, name_));
  if (!refused_.empty() && optimizes_) lower_for_fallback(graph);
  for (Tensor& weight : weights_) weight = resident(weight);
}

bool PluginBackend::bind(Binder& binder) const {
  if (on_host_.contains(&binder.node())) return fallback_ && fallback_->bind(binder);
  if (binder.writes_cache()) return false;
  const Lowering* lowering = find_lowering(binder.node().type);
  if (lowering == nullptr) unsupported("it cannot run on ", name_);
  Emitter emitter(*queue_, findings_, binder.node(), &binder);
  follow(*lowering, emitter);
  return true;
}

void PluginBackend::upload(void* to, const void* from, size_t bytes) const {
  queue_->copy(GK_UPLOAD, to, from, bytes);
}

void PluginBackend::download(void* to, const void* from, size_t bytes) const {
  queue_->copy(GK_DOWNLOAD, to, from, bytes);
}

void PluginBackend::copy_bytes(void* to, const void* from, size_t bytes) const {
  queue_->copy(GK_ON_DEVICE, to, from, bytes);
}

void PluginBackend::copy(Binder& binder, const View& from, const View& to) const {
  Emitter emitter(*queue_, findings_, binder.node(), &binder);
  device::copy({from, &emitter}, {to, &emitter});
}

void PluginBackend::run(const Segment& segment, std::span<std::byte* const> bases, bool timed,
                        FunctionRef<void(std::span<const Step>)> launch) const {
  if (!timed) return run_segment(*queue_, segment, bases, launch);
  for (const Step& step : segment.steps) {
    Step awaited = step;
    awaited.run =
        std::make_shared<const std::function<void(const Frame&)>>([&](const Frame& frame) {
          (*step.run)(frame);
          queue_->wait();
        });
    launch({&awaited, 1});
  }
}

}  // namespace graphkiln::device
