#pragma once

#include <vector>

#include "base/tensor/tensor.h"
#include "ops/tensor/sorting.h"

namespace graphkiln {

// Slices or elements, in groups of equal ones. NaNs equal each other and come last.
struct Distinct {
  struct Group {
    int64_t begin, count;
  };

  std::vector<Keyed> order;   // the members of each group, by rising position
  std::vector<Group> groups;  // stretches of `order`, by rising value

  int64_t first_of(const Group& group) const { return order[group.begin].index; }
  // Writes for each position that of its group in `groups`.
  void number(int64_t* numbers) const;
};

// Compares the slices along the middle axis of `split` as words are, element by element.
Distinct distinct_slices(const Tensor& x, AxisSplit split);
Distinct distinct_elements(const Tensor& x);

}  // namespace graphkiln
