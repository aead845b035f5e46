#pragma once

#include "base/function_ref.h"
#include "ops/support/builder_helpers.h"

// The node that writes new keys or values into a cache. TensorScatter is the same node for a cache
// that never grows.
//
// It lengthens the cache with zeros to `Total` positions, if it is shorter, and writes `Added` from
// position `Starts` on. `Starts` has one number, or one per index of the first axis.
//
// With a `window`, the cache grows only until it holds that many positions, and from then on drops
// the oldest, as ONNX Runtime's sliding_window_cache does. It keeps the added positions below
// `Ends`. `Visible` then has all that the added positions may attend to, from position `First` on.
namespace graphkiln::caches {

constexpr std::string_view kUpdate = "ai.graphkiln.CacheUpdate";
enum Operand : uint8_t { Past, Added, Starts, Total, Ends };
enum Result : uint8_t { Present, Visible, First };

inline bool is_update(const Node& node) {
  return node.type == kUpdate || node.type == "TensorScatter";
}

// Builds the node without a window.
Value* update(Builder& b, Value* past, Value* added, Value* starts, Value* total, int64_t axis);

// The kernel, for operands whose axes after the cache's own are dense.
class Update {
 public:
  struct Operands {
    void* cache;  // it starts with the past
    const void* added;
    const int64_t* starts;  // null stands for zero
    const int64_t* ends = nullptr;
    void* visible = nullptr;  // dense; needed only if `stages`
    int64_t* first = nullptr;
  };
  // Is told of the bytes of the past that are about to change.
  using Overwrite = FunctionRef<void(std::byte*, size_t)>;

  static size_t axis_of(const Node& node, size_t rank);

  // `held` is the length of the past, and `cache` the layout of the result.
  Update(const Node& node, DType dtype, int64_t held, Layout cache, Layout added,
         bool starts_per_entry);

  bool slides() const { return window_ > 0; }
  // Whether `Visible` is a tensor of its own, since one step may drop what it still has to read.
  bool stages() const { return slides() && steps_ > 1; }
  void operator()(const Operands& operands, Overwrite overwrite) const;

 private:
  class Lane;

  int64_t first_held(int64_t total) const;
  void write(const Lane& lane, int64_t start) const;
  int64_t slide(const Lane& lane, int64_t start, int64_t end, std::byte* visible) const;

  DType dtype_;
  Layout cache_, added_;
  size_t axis_;
  int64_t held_, length_, steps_, width_, window_;
  int64_t lanes_;
  bool circular_, starts_per_entry_;
};

}  // namespace graphkiln::caches
