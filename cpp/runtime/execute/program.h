#pragma once

#include <memory>
#include <unordered_map>

#include "runtime/backend.h"
#include "runtime/bind/plan_cache.h"
#include "runtime/memory/arena_pool.h"
#include "runtime/memory/report.h"

namespace graphkiln {

struct StepTiming {
  std::string node, kernel;
  double seconds;
  int64_t flops, bytes;
  std::string_view micro_kernel;
  int inner_axis;
};

struct RunOptions {
  std::vector<StepTiming>* profile = nullptr;  // receives each step, those of bodies included
  double* binding_seconds = nullptr;           // receives the time spent binding shapes
  // Receives each segment once. The run then stops when no shape is left to find, without results.
  std::vector<SegmentReport>* plan = nullptr;
  UndoLog* undo = nullptr;  // needed for a program with state
  int depth = 0;            // how many bodies lie around the program
};

// A lowered graph, ready to run on any shapes from any number of threads.
class Program {
 public:
  // What the programs of one model share.
  struct Setting {
    std::shared_ptr<const Backend> backend;
    std::shared_ptr<ArenaPool> pool;
    size_t margin = 0;  // see memory_check.h
  };

  Program(std::shared_ptr<const Graph> graph, Setting setting,
          const RequestedOutputs& requested = {});

  const Schedule& schedule() const { return schedule_; }
  // The results may share memory with the inputs, with weights and with each other. A result is
  // computed straight into its destination, if it has one of its type and shape and the plan
  // allows.
  std::vector<Slot> run(std::vector<Slot> inputs, const RunOptions& options,
                        std::span<const Tensor> destinations = {}) const;
  // Forgets the shapes that it has bound.
  void trim() const;

 private:
  struct Run;

  bool report(size_t begin, const Run& run) const;
  void place_buffers(const Segment& segment, Run& run) const;
  void execute(const Segment& segment, Run& run) const;
  std::vector<Tensor> run_as_body(std::vector<Tensor> inputs, RunOptions options) const;

  std::shared_ptr<const Graph> graph_;
  Setting setting_;
  const Device* device_;
  Schedule schedule_;
  std::unordered_map<const Graph*, std::unique_ptr<Program>> bodies_;
  mutable PlanCache plans_;
};

}  // namespace graphkiln
