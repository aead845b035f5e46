#pragma once

#include "runtime/bind/binder.h"

namespace graphkiln {

// A segment that follows changing shapes cheaply, as a decoder needs at every token. It binds again
// only the nodes whose operands changed. Of twins, which are equal nodes with equal operands as in
// repeated layers, it binds one and copies the result to the others.
class Rebinder {
 public:
  Rebinder(const Schedule& schedule, size_t begin, std::span<const Slot> slots,
           const Backend& backend, size_t margin);

  const Segment& segment() const { return binder_.segment_; }
  // Returns false, and is of no further use, if the new values need other steps or buffers.
  bool follow(std::span<const Slot> slots);

 private:
  // All that binding knows of a value, but for its buffer.
  struct Form {
    Fact fact;
    View view;
    Capacity capacity;
  };
  using FormPtr = std::shared_ptr<const Form>;
  struct Item {
    FormPtr form;
    Binder::State* state = nullptr;
    int buffer = -1;
    bool owns_buffer = false;  // a constant, or a value from before the segment
    bool shares_copy = false;  // a node may read a copy of it that an earlier one makes
    bool changed = false;      // in this call
    bool stale = false;        // `state` lags behind `form`
  };
  struct Task {
    uint32_t inputs, outputs, end;  // in `operands_`
    int twin = -1;
  };

  void index();
  bool are_twins(size_t a, size_t b);
  std::span<const int> inputs(const Task& task) const;
  std::span<const int> outputs(const Task& task) const;

  void follow_guards(std::span<const Slot> slots);
  void follow_node(size_t task);
  void follow_export(size_t index);
  void copy_twin(size_t from, size_t to);
  FormPtr shared(Form form);
  void assign(Item& item, FormPtr form);
  void refresh(Item& item, size_t record);
  void resize_buffers(size_t record);

  Binder binder_;
  size_t begin_;
  std::vector<Item> items_;
  std::vector<Task> tasks_;  // per node
  std::vector<int> operands_, guard_items_, export_items_;
  std::vector<std::pair<size_t, FormPtr>>
      fresh_;                 // the latest forms of this call, and their hashes
  std::vector<int> resized_;  // arena buffers, in this call
};

}  // namespace graphkiln
