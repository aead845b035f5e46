#pragma once

#include <memory>
#include <vector>

#include "base/tensor/tensor.h"

namespace graphkiln {

// An immutable list of tensors: the one element of a tensor of type Sequence. It is a persistent
// balanced tree, so a copy is free, and an edit shares all but a logarithmic part with the
// original.
class Sequence {
 public:
  struct Node;

  Sequence() = default;
  // Elements that an item only borrows must outlive all sequences made from this one.
  explicit Sequence(std::vector<Tensor> items);
  // The sequence that a tensor holds. Assign to it only in a kernel's own output.
  static Sequence& in(const Tensor& tensor);

  int64_t size() const;
  const Tensor& operator[](int64_t position) const;
  std::vector<Tensor> items() const;

  Sequence with(int64_t position, Tensor item) const;
  Sequence without(int64_t position) const;

 private:
  // Appended items gather in a short tail first, so that appending takes amortized constant time.
  std::shared_ptr<const Node> head_, tail_;
};

}  // namespace graphkiln
