#pragma once

#include <unordered_map>

#include "graph/attributes.h"

namespace graphkiln {

// The first of these attributes that is there and holds a tensor, or a list that is not empty. The
// result is absent if there is none.
Tensor list_among(const Attributes& attributes, std::initializer_list<std::string_view> names);
// The same, where there must be one.
Tensor required_list(const Attributes& attributes, std::initializer_list<std::string_view> names);

// The standard hash of an integer is the integer, so a model could put all its keys in one bucket.
struct SaltedHash {
  SaltedHash();
  size_t operator()(int64_t key) const noexcept { return static_cast<size_t>(key) ^ salt; }
  size_t salt;
};
using IntegerMap = std::unordered_map<int64_t, int64_t, SaltedHash>;

// Finds strings or numbers in a list of keys. NaN equals NaN, and the last of equal keys counts.
class Lookup {
 public:
  explicit Lookup(const Tensor& keys);

  int64_t size() const { return keys_.count(); }
  // Each element's position among the keys, or `size()` if it is not one.
  Ints find(const Tensor& elements) const;

 private:
  Ints bits_of(const Tensor& numbers) const;

  Tensor keys_;
  std::unordered_map<std::string_view, int64_t> strings_;
  IntegerMap numbers_;
};

}  // namespace graphkiln
