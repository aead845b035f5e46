#include "runtime/device.h"

namespace graphkiln {
namespace {

struct OnDevice {
  const Device* device;
  std::shared_ptr<void> memory;

  void operator()(void*) { memory.reset(); }
};

}  // namespace

const Device* Device::of(const Tensor& tensor) {
  const auto* mark = std::get_deleter<OnDevice>(tensor.owner);
  return mark != nullptr ? mark->device : nullptr;
}

bool Device::is_lent(const Tensor& tensor) {
  const auto* mark = std::get_deleter<OnDevice>(tensor.owner);
  return mark != nullptr && !mark->memory;
}

std::shared_ptr<void> Device::owner(std::shared_ptr<void> memory) const {
  void* const address = memory.get();
  return {address, OnDevice{this, std::move(memory)}};
}

}  // namespace graphkiln
