#include "backends/device/queue.h"

#include "base/system/memory.h"

namespace graphkiln::device {
namespace {

constexpr size_t kShortConstant = 256;

}  // namespace

Queue::Queue(const gk_plugin& plugin, const std::string& kind, int index) : plugin_(plugin) {
  if (const gk_error error = plugin.open(kind.c_str(), index, &queue_)) {
    raise(Fault::Resource, error);
  }
}

std::shared_ptr<void> Queue::allocate(size_t bytes) const {
  void* address = nullptr;
  if (const gk_error error = attempt(&gk_plugin::allocate, bytes, &address)) {
    raise(Fault::Resource,
          cat("cannot allocate ", bytes, " bytes on the device: ", std::string_view(error)));
  }
  return own(address, &gk_plugin::release);
}

Tensor Queue::resident(const Tensor& constant) const {
  const size_t bytes = constant.bytes();
  const bool is_short = bytes <= kShortConstant;
  const Key key{is_short ? nullptr : constant.data, bytes,
                std::string(static_cast<const char*>(constant.data), is_short ? bytes : 0)};
  const auto held = hold();
  std::shared_ptr<void> copy = residents_[key].lock();
  if (!copy) {
    const std::shared_ptr<void> memory = allocate(bytes);
    ask(&gk_plugin::copy, GK_UPLOAD, memory.get(), constant.data, bytes);
    release_pages(constant.owner, constant.data, bytes);
    // It holds the original, so that no other tensor can come to have that address.
    copy = {memory.get(),
            [self = shared_from_this(), key, memory, original = constant.owner](void*) {
              const auto held = self->hold();
              const auto entry = self->residents_.find(key);
              if (entry != self->residents_.end() && entry->second.expired()) {
                self->residents_.erase(entry);
              }
            }};
    residents_[key] = copy;
  }
  return {constant.dtype, constant.shape, copy.get(), copy};
}

}  // namespace graphkiln::device
