#pragma once

#include <unordered_set>

#include "backends/device/emitter.h"
#include "runtime/backend.h"

namespace graphkiln::device {

// Runs one model on a device that a plugin drives.
class PluginBackend final : public Backend, public Device {
 public:
  struct Placement {
    std::string node;
    std::string obstacle;  // what keeps it off the device; empty if nothing does
  };

  // `name` is the device as the user spelt it. A node that the device cannot run goes to
  // `fallback`; without one, it is an error at load.
  PluginBackend(std::shared_ptr<const Queue> queue, Findings findings, std::string name,
                std::shared_ptr<const Backend> fallback)
      : queue_(std::move(queue)),
        findings_(std::move(findings)),
        name_(std::move(name)),
        fallback_(std::move(fallback)) {}

  void fuse(Graph& graph) const override;
  bool keeps_whole(const Node& node) const override;
  void lower(Graph& graph) const override;
  bool bind(Binder& binder) const override;
  const Device* device() const override { return this; }

  const std::shared_ptr<const Queue>& queue() const { return queue_; }
  // Every node that computes something in a run, those of bodies included.
  const std::vector<Placement>& placements() const { return placements_; }

 private:
  using ValueSet = std::unordered_set<const Value*>;

  void place(const Graph& graph) const;
  void lower_for_fallback(Graph& graph) const;
  std::string obstacle_to(const Node& node, const ValueSet& settled) const;

  std::pair<std::string, int> identity() const override { return queue_->identity; }
  bool runs(const Node& node) const override { return !on_host_.contains(&node); }
  std::shared_ptr<void> allocate(size_t bytes) const override { return queue_->allocate(bytes); }
  Tensor resident(const Tensor& constant) const override { return queue_->resident(constant); }
  void upload(void* to, const void* from, size_t bytes) const override;
  void download(void* to, const void* from, size_t bytes) const override;
  void copy_bytes(void* to, const void* from, size_t bytes) const override;
  void synchronize() const override { queue_->drain(); }
  void copy(Binder& binder, const View& from, const View& to) const override;
  void run(const Segment& segment, std::span<std::byte* const> bases, bool timed,
           FunctionRef<void(std::span<const Step>)> launch) const override;

  std::shared_ptr<const Queue> queue_;
  Findings findings_;
  std::string name_;
  std::shared_ptr<const Backend> fallback_;

  // Written by `fuse` and `lower` alone, before anything runs.
  mutable bool optimizes_ = false;
  mutable std::vector<Placement> placements_;
  mutable std::unordered_set<const Node*> refused_;
  mutable std::unordered_set<const Node*> on_host_;
  mutable std::vector<Tensor> weights_;  // keeps those that lowerings read on the device
};

}  // namespace graphkiln::device
