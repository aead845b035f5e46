#pragma once

#include <span>

#include "base/function_ref.h"
#include "runtime/bind/segment.h"

namespace graphkiln {

class Binder;

// Memory that the host cannot touch, and the means to reach it. Within a segment, values stay where
// they were made until a step needs them elsewhere; between segments they are on the host.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::shared_ptr<void> allocate(size_t bytes) const = 0;
  // The device's copy of a constant. Everyone who asks while it lives gets the same one.
  virtual Tensor resident(const Tensor& constant) const = 0;
  // Both follow the steps launched so far, and have finished when they return.
  virtual void upload(void* to, const void* from, size_t bytes) const = 0;
  virtual void download(void* to, const void* from, size_t bytes) const = 0;

  // Emits the steps that copy between two views on the device.
  virtual void copy(Binder& binder, const View& from, const View& to) const = 0;

  // Runs a segment by giving its steps to `launch` in order, or by replaying what that once did
  // with the same arena. If `timed`, each step is launched, and finishes before it returns.
  virtual void run(const Segment& segment, const void* arena, bool timed,
                   FunctionRef<void(std::span<const Step>)> launch) const = 0;
};

}  // namespace graphkiln
