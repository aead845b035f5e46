#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "graph/graph.h"
#include "ops/core/call.h"

namespace graphkiln {

class UndoLog;

// A strided window on a buffer. `start` takes the place of the layout's offset, which stays zero.
struct View : Layout {
  DType dtype = DType::Undefined;
  int buffer = -1;
  int64_t start = 0;

  explicit operator bool() const { return buffer >= 0; }
  // Other elements of the same buffer, given relative to this view's first.
  View with(Layout layout) const {
    const int64_t offset = std::exchange(layout.offset, 0);
    return {std::move(layout), dtype, buffer, start + offset};
  }
  bool operator==(const View&) const = default;
};

// Whether both have the same elements at the same positions.
bool same_elements(const View& a, const View& b);

// The memory of state that grows in place.
struct Capacity {
  Shape shape;          // larger than the state's, and so it sets the strides
  int64_t dropped = 0;  // the positions at its start that a window has left behind
  // On a device the spare positions hold zeros, since attention reads some. But not if this is set.
  bool stale = false;

  bool empty() const { return shape.empty(); }
  bool operator==(const Capacity&) const = default;
};

// A value that lives between segments.
struct Slot {
  Tensor tensor;
  bool known = false;  // it follows from shapes alone
  Capacity capacity;

  Layout layout() const;
  // A dense copy on the host.
  Tensor copy() const;
};

// The addresses of one step's operands in one run.
struct Frame {
  void* const* operands;  // the reads, then the writes, each at its view's first element
  std::byte* workspace;
  size_t workspace_bytes;  // per thread
  Slot* slots;
  const Call::RunBody* run_body;
  // What keeps an operand's memory alive. Null for memory that the caller has lent.
  FunctionRef<std::shared_ptr<void>(size_t operand)> owner;
  UndoLog* undo;  // for steps that overwrite state

  template <class T = float>
  T* at(size_t operand) const {
    return static_cast<T*>(operands[operand]);
  }
  template <class T = float>
  T* scratch(int thread) const {
    return reinterpret_cast<T*>(workspace + thread * workspace_bytes);
  }
};

struct Buffer {
  enum class Home : uint8_t {
    Arena,
    Heap,      // outlives the segment, or has elements to construct
    Constant,  // in `constant`
    Slot,      // made before the segment
  };

  Home home = Home::Arena;
  DType dtype = DType::UInt8;
  int64_t count = 0;
  size_t alignment = 0;  // if a kernel demands one
  bool on_device = false;
  Tensor constant;
  int slot = -1;                    // the constant or earlier value that it is
  int value = -1;                   // the slot that it was made for
  int first = -1, last = -1;        // the steps that touch it
  std::vector<int> donors;          // buffers that its first step may overwrite
  int in_place_of = -1;             // the donor that the planner chose
  size_t offset = 0, reserved = 0;  // its place in the arena

  size_t bytes() const { return checked_multiply(count, static_cast<int64_t>(size_of(dtype))); }
  // The bytes by which its start may have to move up from an ordinary allocation's.
  size_t slack() const;
};

// The first multiple of `alignment` from `address` on. An alignment of zero asks for nothing.
inline std::byte* aligned(std::byte* address, size_t alignment) {
  return alignment == 0 ? address
                        : address + (-reinterpret_cast<uintptr_t>(address) & (alignment - 1));
}

struct Step {
  struct Operand {
    int buffer;
    int64_t byte_offset;
  };

  const Node* node;
  std::string_view kernel, micro_kernel;
  std::vector<Operand> operands;
  int workspace = -1;
  size_t workspace_bytes = 0;
  int64_t flops = 0, traffic = 0;  // for profiles
  int inner_axis = -1;             // likewise: the one along which its first result is contiguous
  uint64_t signature = 0;          // as in `Launch`
  std::shared_ptr<const std::function<void(const Frame&)>> run;
};

// A stretch of the schedule bound to concrete shapes. It ends where a shape depends on data.
struct Segment {
  // What the segment assumed about an incoming value.
  struct Guard {
    int slot;
    DType dtype;
    Shape shape;
    Capacity capacity;
    bool on_device;
    Tensor contents;  // only if they decided a shape or a place

    bool admits(const Slot& value) const;
  };
  struct Export {
    int slot;
    View view;
    Capacity capacity;
    bool known;
  };

  size_t end = 0;  // the first node after it
  std::vector<Guard> guards;
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<Export> exports;
  std::vector<int> expired;  // slots that nothing reads afterwards
  size_t arena_bytes = 0, device_arena_bytes = 0;
  size_t margin = 0;                         // see memory_check.h
  mutable std::shared_ptr<void> recordings;  // the device's own
};

}  // namespace graphkiln
