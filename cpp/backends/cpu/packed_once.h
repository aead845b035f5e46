#pragma once

#include <any>
#include <map>
#include <string>

#include "base/tensor.h"

namespace graphkiln::cpu {

// Room for packed weights.
Tensor empty_weights(DType dtype, Shape shape);

// While it lives, the calling thread packs each weight once, however many nodes and bodies read it.
class PackingScope {
 public:
  PackingScope();
  PackingScope(const PackingScope&) = delete;
  PackingScope& operator=(const PackingScope&) = delete;
  ~PackingScope();

  // What `pack` makes of `weights`. `form` must spell all else that this depends on.
  template <class Pack>
  static auto once(const Tensor& weights, const std::string& form, Pack pack) {
    std::any& packed = find(weights, form);
    if (!packed.has_value()) packed = pack();
    return std::any_cast<decltype(pack())>(packed);
  }

 private:
  struct Entry {
    std::weak_ptr<void> source;  // once it is freed, its address may be another weight's
    std::any packed;
  };

  static std::any& find(const Tensor& weights, const std::string& form);

  std::map<std::pair<const void*, std::string>, Entry> entries_;
  PackingScope* outer_;
};

}  // namespace graphkiln::cpu
