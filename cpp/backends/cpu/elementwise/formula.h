#pragma once

#include <array>
#include <span>
#include <vector>

#include "backends/cpu/microkernels/elementwise.h"
#include "graph/attributes.h"

namespace graphkiln::cpu {

// A chain of element-wise operations, held in a fused node's attribute "formula". Its last term is
// its result.
struct Term {
  // A source is an input of the node by its index, or one of these.
  static constexpr int64_t kNone = -1;
  static constexpr int64_t kAnchor =
      -2;  // the result of the product or convolution that it follows
  static constexpr int64_t result_of(size_t term) { return -3 - static_cast<int64_t>(term); }
  static constexpr size_t term_of(int64_t source) { return -3 - source; }

  Opcode opcode;
  std::array<int64_t, 3> sources{kNone, kNone, kNone};
};
using Formula = std::vector<Term>;

constexpr size_t kMostTerms = 16, kMostOperands = 16;

Formula formula_of(const Attributes& attributes);
void set_formula(Attributes& attributes, const Formula& formula);
size_t count_uses(std::span<const Term> formula, int64_t source);

// A formula made ready to run on rectangles of elements, a cache-sized piece at a time.
class Evaluator {
 public:
  // The terms before `first` are already computed, and the last of them stands as the anchor.
  explicit Evaluator(Formula formula = {}, size_t first = 0);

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
