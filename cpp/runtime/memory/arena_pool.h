#pragma once

#include <map>
#include <memory>
#include <vector>

#include "base/system/fork.h"
#include "runtime/device.h"

namespace graphkiln {

// The working memory of one run.
struct Arena {
  std::shared_ptr<void> memory, device_memory;
  size_t bytes = 0, device_bytes = 0;
  size_t needed = 0;       // by the run that has it
  int oversized_runs = 0;  // in a row

  void fit(const Segment& segment, const Device* device);
};

// Memory that a model keeps between runs, so that a steady run causes no page faults.
class ArenaPool : public std::enable_shared_from_this<ArenaPool> {
 public:
  Arena take_arena();
  void return_arena(Arena arena);
  // Memory for a result. It comes back to the pool when its last owner is done.
  std::shared_ptr<void> allocate_result(size_t bytes);
  // The same on a device. Runs that ask alike get the same addresses, which recordings hold.
  std::shared_ptr<void> allocate_on(const Device& device, size_t bytes);
  void trim();

 private:
  struct Spare {
    size_t bytes;
    std::shared_ptr<void> memory;
  };
  // By size and address.
  using DeviceSpares = std::map<std::pair<size_t, uintptr_t>, std::shared_ptr<void>>;

  void keep(Spare spare);
  void keep_on_device(Spare spare);

  std::vector<Arena> arenas_;
  std::vector<Spare> spares_;  // the oldest first
  size_t spare_bytes_ = 0;
  DeviceSpares device_spares_;
  size_t device_spare_bytes_ = 0;
  Mutex mutex_{
      [this] { abandon(arenas_, spares_, spare_bytes_, device_spares_, device_spare_bytes_); }};
};

}  // namespace graphkiln
