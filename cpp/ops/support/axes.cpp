#include "ops/support/axes.h"

#include <numeric>

namespace graphkiln {

AxisSet axis_set(const Ints& axes, size_t rank) {
  require(rank <= kMaxRank, "its result has more than ", kMaxRank, " axes");
  AxisSet set;
  for (const int64_t axis : axes) set.set(normalize_axis(axis, rank));
  require(set.count() == axes.size(), "the axes ", axes, " repeat");
  return set;
}

Ints permutation_of(const Attributes& attributes, size_t rank) {
  Ints permutation(rank);
  std::iota(permutation.rbegin(), permutation.rend(), 0);
  permutation = attributes.ints("perm", std::move(permutation));
  require(permutation.size() == rank, "its input has ", rank, " axes, but needs ",
          permutation.size());
  axis_set(permutation, rank);  // fails if they repeat
  for (int64_t& axis : permutation) axis = static_cast<int64_t>(normalize_axis(axis, rank));
  return permutation;
}

}  // namespace graphkiln
