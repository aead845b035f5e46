#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "backends/device/interface.h"
#include "base/function_ref.h"
#include "base/system/fork.h"

namespace graphkiln::device {

// What all the queues of one device in this process have to agree on.
class SharedDevice {
 public:
  using Work = FunctionRef<gk_error()>;

  static SharedDevice& of(const gk_plugin& plugin, const std::string& kind, int index);

  // Runs work that would break a capture on any stream of the device, and be broken by it. That is
  // whatever may touch the default stream or wait for the whole device, as allocating does.
  gk_error between_captures(Work work);

  // Runs a capture while none of that work does. Gives up if the device stays busy.
  void capture(FunctionRef<void()> work);

  // Runs work on a thread that launches on no other device of this kind, since InfiniOps keeps one
  // cuBLAS handle per thread. That is the caller's own, unless it began with another device.
  gk_error on_own_thread(Work work);

 private:
  class Deputy;

  SharedDevice(std::string kind, int index);
  ~SharedDevice() = default;

  const std::string kind_;
  const int index_;
  std::atomic<int> busy_ = 0;  // threads in `between_captures`
  Mutex capturing_;
  Deputy* deputy_ = nullptr;
  Mutex deputing_;
};

}  // namespace graphkiln::device
