#pragma once

#include <array>
#include <span>
#include <vector>

#include "backends/cpu/microkernels/elementwise.h"
#include "ops/core/inference.h"

namespace graphkiln::cpu {

// One step of an element-wise program, which a fused node holds in its attribute "program". The
// last one gives the result.
struct Instruction {
  // A source is an input of the node by its index, or one of these.
  static constexpr int64_t kNone = -1;
  static constexpr int64_t kAnchor = -2;  // the result of the product or convolution before it
  static constexpr int64_t result_of(size_t index) { return -3 - static_cast<int64_t>(index); }
  static constexpr size_t index_of(int64_t source) { return -3 - source; }

  std::string_view op;  // one of the `ElementRoutines`
  std::array<int64_t, 3> sources{kNone, kNone, kNone};
};
using Instructions = std::vector<Instruction>;

constexpr size_t kMostInstructions = 16, kMostOperands = 16;

// -1 if there is no such instruction.
int64_t opcode_of(std::string_view op);
Instructions program_of(const Attributes& attributes);
void set_program(Attributes& attributes, const Instructions& program);
size_t count_uses(std::span<const Instruction> program, int64_t source);
// Checks a node's program, whose operands follow `anchor_inputs` others.
void check_program(Inference& rule, size_t anchor_inputs);

// A program made ready to run on rectangles of elements, a cache-sized piece at a time.
class Evaluator {
 public:
  // The instructions before `first` are already computed, and the last of them stands as the
  // anchor.
  explicit Evaluator(Instructions program = {}, size_t first = 0);

  bool empty() const { return steps_.empty(); }
  // The sources whose strips `run` takes, in order.
  const std::vector<int64_t>& operands() const { return operands_; }
  // `out` may be where an operand lies.
  void run(const Strip* operands, float* out, int64_t out_stride, int64_t rows,
           int64_t columns) const;

 private:
  struct Step {
    ElementRoutines::Apply apply;
    std::vector<int> places;  // an operand's index, or the complement of a register's
    int target;
  };

  std::vector<Step> steps_;
  std::vector<int64_t> operands_;
};

}  // namespace graphkiln::cpu
