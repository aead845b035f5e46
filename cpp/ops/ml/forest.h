#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/tensor/tensor.h"

namespace graphkiln::ml {

// Decision trees as a model describes them.
struct Trees {
  // Numbered as in TreeEnsemble.
  enum class Test : uint8_t { AtMost, Below, AtLeast, Above, Equal, Unequal, Member, Leaf };

  struct Vote {
    int64_t target;
    double weight;
  };

  struct Node {
    Test test = Test::Leaf;
    bool true_if_missing = false;
    int64_t feature = 0, if_true = 0, if_false = 0;
    double threshold = 0;
    std::vector<double> members;
    std::vector<Vote> votes;
  };

  std::vector<Node> nodes;
  Ints roots;
};

// Trees laid out to be walked without branching, several at a time.
class Forest {
 public:
  enum class Aggregate : uint8_t { Average, Sum, Min, Max };

  Forest(const Trees& trees, int64_t targets, Aggregate aggregate);

  // How many features a row needs.
  int64_t features() const { return features_; }
  int64_t size() const { return std::ssize(roots_); }
  // The most tests and votes that one row meets in one tree.
  int64_t longest_walk() const { return longest_walk_; }
  // Takes float64 rows, and fills one score per row and target.
  void predict(const Tensor& rows, double* scores) const;

 private:
  // Every comparison is restated as `value <= threshold`, which NaN fails, on a feature or on its
  // negation. The two children lie side by side. A leaf leads to itself.
  struct Step {
    double threshold;
    uint32_t column, on_false;
  };
  struct Column {
    int64_t feature;
    double sign;
  };
  struct Range {
    uint32_t begin = 0, end = 0;
  };

  template <bool with_sets>
  void walk(std::span<const double> values, int64_t rows, double* scores) const;

  int64_t targets_, features_ = 0, longest_walk_;
  Aggregate aggregate_;
  std::vector<Column> columns_{{0, 0}};  // leaves read the first, which no feature fills
  std::vector<uint32_t> roots_;
  std::vector<Step> steps_;
  // Per step: a leaf's votes, and the sorted set that replaces a comparison.
  std::vector<Range> leaves_, sets_;
  std::vector<Trees::Vote> votes_;
  std::vector<double> members_;
};

}  // namespace graphkiln::ml
