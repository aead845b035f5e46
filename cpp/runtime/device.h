#pragma once

#include <span>

#include "base/function_ref.h"
#include "runtime/bind/segment.h"

namespace graphkiln {

class Binder;

// Memory that the host cannot touch, and the means to reach it. Values stay where they were made
// until a step or the caller needs them elsewhere.
class Device {
 public:
  virtual ~Device() = default;

  // The device that holds a tensor, which its owner tells. Null for the host.
  static const Device* of(const Tensor& tensor);
  // Whether the tensor is on a device, in memory that the caller has only lent.
  static bool is_lent(const Tensor& tensor);
  // The owner for a tensor on this device. `memory` is null if it is lent.
  std::shared_ptr<void> owner(std::shared_ptr<void> memory) const;

  // InfiniRT's name for its kind, and its number among those.
  virtual std::pair<std::string, int> identity() const = 0;
  // False for a node that the host runs.
  virtual bool runs(const Node& node) const = 0;

  virtual std::shared_ptr<void> allocate(size_t bytes) const = 0;
  // The device's copy of a constant. Everyone who asks while it lives gets the same one.
  virtual Tensor resident(const Tensor& constant) const = 0;
  // These follow the steps launched so far. The first two have finished when they return.
  virtual void upload(void* to, const void* from, size_t bytes) const = 0;
  virtual void download(void* to, const void* from, size_t bytes) const = 0;
  virtual void copy_bytes(void* to, const void* from, size_t bytes) const = 0;
  // Waits for all work on the device, that of other libraries too.
  virtual void synchronize() const = 0;

  // Emits the steps that copy between two views on the device. `from` broadcasts.
  virtual void copy(Binder& binder, const View& from, const View& to) const = 0;

  // Runs a segment by giving its steps to `launch` in order, or by replaying what that once did
  // with its buffers at the same `bases`. If `timed`, each step is launched, and finishes before
  // it returns.
  virtual void run(const Segment& segment, std::span<std::byte* const> bases, bool timed,
                   FunctionRef<void(std::span<const Step>)> launch) const = 0;
};

}  // namespace graphkiln
