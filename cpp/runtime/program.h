#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "runtime/backend.h"

namespace graphkiln {

struct StepTiming {
  std::string node, kernel;
  double seconds;
  int64_t flops, bytes;
};

struct RunOptions {
  std::vector<StepTiming>* profile = nullptr;  // receives each step, those of bodies included
};

// A lowered graph, ready to run on any shapes from any number of threads.
class Program {
 public:
  Program(std::shared_ptr<const Graph> graph, std::shared_ptr<const Backend> backend);

  // The results may share memory with the inputs, with weights and with each other.
  std::vector<Tensor> run(std::vector<Tensor> inputs, const RunOptions& options) const;

 private:
  struct Arena {
    std::shared_ptr<void> memory;
    size_t bytes = 0;
    std::shared_ptr<void> device_memory;
    size_t device_bytes = 0;
  };

  std::shared_ptr<const Segment> segment_at(size_t begin, std::span<const Slot> slots) const;
  void execute(const Segment& segment, Arena& arena, std::span<Slot> slots,
               const RunOptions& options) const;

  std::shared_ptr<const Graph> graph_;
  std::shared_ptr<const Backend> backend_;
  const Device* device_;
  Schedule schedule_;
  std::unordered_map<const Graph*, std::unique_ptr<Program>> bodies_;

  mutable std::mutex mutex_;
  // By first node, the most recently used first.
  mutable std::unordered_map<size_t, std::vector<std::shared_ptr<const Segment>>> segments_;
  mutable std::vector<Arena> idle_arenas_;
};

}  // namespace graphkiln
