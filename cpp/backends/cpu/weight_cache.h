#pragma once

#include <map>
#include <string>

#include "base/function_ref.h"
#include "base/tensor/tensor.h"

namespace graphkiln::cpu {

// Room for packed weights.
Tensor empty_weights(DType dtype, Shape shape);

// While it lives, the calling thread packs each weight once, however many nodes and bodies read it.
class WeightCache {
 public:
  explicit WeightCache(bool decodes);
  WeightCache(const WeightCache&) = delete;
  WeightCache& operator=(const WeightCache&) = delete;
  ~WeightCache();

  // What `pack` makes of the tensors that are present. `form` must spell all else that it depends
  // on.
  static Tensor once(std::initializer_list<Tensor> sources, std::string form,
                     FunctionRef<Tensor()> pack);
  // Whether the weights will mostly meet a single row, and so want no kernel that is slower there.
  static bool is_for_decoding();

 private:
  struct Entry {
    std::vector<std::weak_ptr<void>> sources;  // once one is freed, another may get its address
    Tensor packed;
  };

  std::map<std::string, Entry> entries_;
  bool decodes_;
  WeightCache* outer_;
};

}  // namespace graphkiln::cpu
