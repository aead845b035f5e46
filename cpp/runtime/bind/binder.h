#pragma once

#include <array>
#include <map>
#include <span>
#include <unordered_map>

#include "base/function_ref.h"
#include "runtime/bind/segment.h"
#include "runtime/plan/schedule.h"

namespace graphkiln {

class Backend;
class Device;
class Inference;

// One kernel call, as a backend describes it.
struct Launch {
  std::string_view kernel, micro_kernel;  // literals, for profiles
  std::vector<View> reads, writes;
  size_t workspace = 0;              // bytes per thread
  std::vector<size_t> overwritable;  // reads that the first write may replace, if laid out alike
  int64_t flops = 0;
  // Not zero if it only queues work on a device, which may then be recorded. Launches with equal
  // signatures and addresses queue the same work.
  uint64_t signature = 0;
  std::function<void(const Frame&)> run;
};

// How a kernel needs one operand to lie in memory.
struct Demand {
  Layout layout;
  DType dtype;
  int64_t count;     // the elements that the memory holds from the first on, padding included
  size_t alignment;  // in bytes
};

// Turns nodes into the steps of a segment, for the values at hand. Kernels state their own memory
// through it: the layouts they read and write, their temporaries and their workspace.
class Binder {
 public:
  static Segment bind(const Schedule& schedule, size_t begin, std::span<const Slot> slots,
                      const Backend& backend, size_t margin);

  const Node& node() const { return *entry_->node; }
  const Attributes& attributes() const { return node().attributes; }
  bool has(size_t input) const { return node().input(input) != nullptr; }
  const Fact& in(size_t input) { return *state(entry_->inputs.at(input)).fact; }
  const Fact& out(size_t output = 0) { return *state(entry_->outputs.at(output)).fact; }
  // An input's contents, which ties the segment to them; null if the segment itself computes them.
  const Tensor* contents(size_t input) { return peek(entry_->inputs.at(input)); }
  Shape output_shape(size_t output = 0);

  // An input as it lies in memory, with any strides.
  View input(size_t index);
  // An input without gaps, its axes in `order` from outermost to innermost; row-major by default.
  View dense_input(size_t index, const Ints& order = {});
  // The same for any view. It is copied only if need be.
  View dense(const View& view, const Ints& order = {});
  // Allocates an output.
  View output(size_t index = 0, const Ints& order = {});
  // The same for a kernel that can write rows of the innermost axis further apart than they are
  // long, as they lie in the result of a Concat.
  View spaced_output(size_t index = 0, const Ints& order = {});
  void set_output(size_t index, View view);
  View temporary(DType dtype, const Shape& shape, const Ints& order = {});
  View constant(const Tensor& tensor);

  // The reads and the first write of an element-wise kernel: these inputs, or `anchor` for a
  // negative index. The result is laid out like most that are not broadcast, so that a
  // channel-last region stays so. All are dense in that order, or if `strided` only have an
  // innermost axis that is contiguous or constant.
  Launch elementwise(std::string_view kernel, const Ints& inputs = {0}, bool strided = false,
                     const View& anchor = {});

  // For kernels with demands of their own. An output that the node leaves out is a temporary.
  View input_as(size_t index, const Demand& demand);
  View output_as(size_t index, const Demand& demand);
  // An output that starts as an input: in the same memory if nothing else needs that, or as a copy.
  View overwritten_input(size_t index, size_t output, const Demand& demand);

  void emit(Launch launch);
  void copy(const View& from, const View& to);

  // For backends with a device. The views from the functions above are always on the host.
  // Whether the node writes to a cache, which the binder does itself.
  bool writes_cache() const;
  View device_input(size_t index);
  View device_temporary(DType dtype, const Shape& shape);
  // The same elements on the device or on the host. They are transferred only if need be.
  View moved(View view, bool to_device);

 private:
  friend class Rebinder;

  struct State {
    const Fact* fact = nullptr;
    Fact bound;
    View view;
    std::vector<View> copies;  // in other layouts
    Capacity capacity;
    int guard = -1;        // if it comes from before the segment
    bool pending = false;  // its shape is not known until its step has run
  };

  // What binding one node, or exporting one value, added to the segment.
  struct Record {
    size_t buffers, steps;  // where they start in `made_` and in the segment's steps
    bool unique = false;    // it depends on more than its operands
  };
  // Thrown when a record that is bound again does not keep its steps and buffers.
  struct Diverged {};

  Binder(const Schedule& schedule, std::span<const Slot> slots, const Backend& backend)
      : schedule_(schedule), slots_(slots), backend_(backend) {}

  void bind_from(size_t begin, size_t margin);
  void open_record();
  std::span<const int> buffers_of(size_t record) const;
  std::span<Step> steps_of(size_t record);
  // Lets `bind` overwrite a record's steps and buffers. It returns false to give up.
  void patch(size_t record, FunctionRef<bool()> bind);
  void refuse_patch();

  State& state(int slot);
  View view_of(int slot);
  bool on_device(const View& view) const;
  // The device, if it is the one to run the node.
  const Device* device_for(const Node& node) const;
  // Like `dense`, but done by the device if that holds the view or runs the node.
  View rearranged(const View& view, const Node& node);
  // Gives the view's buffer memory of its own, which outlives the segment.
  void detach(const View& view, int slot);
  bool passes_device_values() const;
  View body_input(size_t index);
  View add_buffer(Buffer buffer, Layout layout);
  bool meet(const View& view, const Demand& demand);
  View temporary_as(const Demand& demand);
  const Tensor* peek(int slot);
  bool bind_node(bool first);
  void bind_views(Inference& rule);
  void bind_portable();
  View place_in_concat(size_t index, const Ints& order, bool spaced);
  View extended_state(size_t axis);
  View unmoved_past(const View& extended, size_t axis);
  void keep_capacity(const View& whole, const View& window);
  bool bind_concat();
  bool bind_cache_update();
  bool lacks_starts();
  void write_on_device(const View& from, const View& to);
  View cache_on_device(size_t axis, int64_t zeros_from);
  void save_for_undo(const View& rows, size_t axis);
  void bind_device_concat();
  void bind_device_update();
  void bind_rounding();
  Segment::Export export_value(int slot);
  void export_live_values();

  const Schedule& schedule_;
  std::span<const Slot> slots_;
  const Backend& backend_;
  const Schedule::Entry* entry_ = nullptr;
  std::unordered_map<int, State> states_;
  std::vector<int> defined_;
  std::map<std::array<int64_t, 3>, View> transfers_;  // by buffer, first and last element
  std::unordered_map<int, View> concats_;  // results of Concat that are partly written, by slot
  std::vector<Record> records_;            // the nodes, the exports, and one that marks the end
  std::vector<int> made_;                  // the buffers that belong to records
  const Record* patched_ = nullptr;
  Record next_{};  // in the patched record
  Segment segment_;
};

}  // namespace graphkiln
