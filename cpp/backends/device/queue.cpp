#include "backends/device/queue.h"

#include <algorithm>
#include <utility>

#include "base/system/memory.h"

namespace graphkiln::device {
namespace {

constexpr size_t kShortConstant = 256;

void check(gk_error error) {
  if (error != nullptr) {
    raise(Fault::Resource, cat("the device reports: ", std::string_view(error)));
  }
}

}  // namespace

Queue::Queue(const gk_plugin& plugin, const std::string& kind, int index, Strays strays)
    : identity(kind, index),
      plugin_(plugin),
      device_(SharedDevice::of(plugin, kind, index)),
      strays_(std::move(strays)) {
  const auto open = [&] { return plugin.open(kind.c_str(), index, &queue_); };
  if (const gk_error error = device_.between_captures(open)) raise(Fault::Resource, error);
}

Queue::~Queue() {
  device_.between_captures([&]() -> gk_error {
    plugin_.close(queue_);
    return nullptr;
  });
}

template <class T>
std::shared_ptr<T> Queue::own(T* object, void (*destroy)(gk_queue*, T*)) const {
  return {object, [self = shared_from_this(), destroy](T* owned) {
            const auto held = self->hold();
            self->await_strays();
            self->device_.between_captures([&]() -> gk_error {
              destroy(self->queue_, owned);
              return nullptr;
            });
          }};
}

gk_error Queue::await_strays() const {
  if (!std::exchange(strays_are_running_, false)) return nullptr;
  return device_.between_captures([&] { return plugin_.drain(queue_); });
}

void Queue::copy(int32_t direction, void* to, const void* from, size_t bytes) const {
  const auto held = hold();
  const auto enqueue = [=, this] { return plugin_.copy(queue_, direction, to, from, bytes); };
  check(await_strays());
  check(enqueue());
  if (direction != GK_ON_DEVICE) log_.reset();
  if (log_) log_->emplace_back(enqueue);
}

void Queue::wait() const {
  const auto held = hold();
  check(await_strays());
  check(plugin_.wait(queue_));
}

void Queue::drain() const {
  const auto held = hold();
  strays_are_running_ = true;
  check(await_strays());
}

bool Queue::is_recordable(const char* name, int slot) const {
  // The other slots call into ATen, whose own temporaries would not outlive a recording.
  return slot == 0 && !strays_.contains({name, slot});
}

std::shared_ptr<Queue::Call> Queue::call_for(const std::string& description) const {
  const auto held = hold();
  if (calls_.size() > next_sweep_) {
    std::erase_if(calls_, [](const auto& entry) { return entry.second.expired(); });
    next_sweep_ = 2 * calls_.size();
  }
  std::weak_ptr<Call>& known = calls_[description];
  std::shared_ptr<Call> call = known.lock();
  if (!call) known = call = std::make_shared<Call>(++serials_);
  return call;
}

void Queue::prepare(Call& call, const char* name, int slot, std::span<const gk_argument> arguments,
                    void* const* addresses) const {
  const auto held = hold();
  gk_call* made = nullptr;
  check(device_.between_captures([&] {
    return plugin_.prepare(queue_, name, slot, arguments.data(), arguments.size(), addresses,
                           &made);
  }));
  const auto tensors = std::ranges::count(arguments, int32_t{GK_TENSOR}, &gk_argument::kind);
  call = {.serial = call.serial,
          .prepared = own(made, plugin_.discard),
          .tensors = static_cast<size_t>(tensors),
          .strays = strays_.contains({name, slot}),
          // Ascend's kernels share one workspace per stream, and free it when one needs more.
          .may_move_workspace = slot == 0};
}

void Queue::launch(Call& call, void* const* addresses) const {
  const auto held = hold();
  // Strays keep order among themselves, so only a change of streams has to wait.
  if (!call.strays) {
    check(await_strays());
  } else if (!strays_are_running_) {
    wait();
    strays_are_running_ = true;
  }
  if (std::exchange(call.may_move_workspace, false)) ++workspace_moves_;
  const auto enqueue = [&] { return plugin_.launch(queue_, call.prepared.get(), addresses); };
  check(device_.between_captures([&] { return device_.on_own_thread(enqueue); }));
  if (!log_) return;
  log_->emplace_back(
      [this, prepared = call.prepared, kept = std::vector(addresses, addresses + call.tensors)] {
        return plugin_.launch(queue_, prepared.get(), kept.data());
      });
}

// It calls nothing but the plugin, since other threads wait for it, and may hold Python's lock.
gk_recording* Queue::capture(const Log& log) const {
  gk_recording* captured = nullptr;
  const auto record = [&]() -> gk_error {
    can_record_ = plugin_.begin_recording(queue_) == nullptr;
    if (!can_record_) return nullptr;
    const bool is_whole = std::ranges::none_of(log, [](const auto& enqueue) { return enqueue(); });
    if (plugin_.end_recording(queue_, &captured) == nullptr && !is_whole) {
      plugin_.forget(queue_, std::exchange(captured, nullptr));
    }
    return nullptr;
  };
  device_.capture([&] { device_.on_own_thread(record); });
  return captured;
}

std::optional<Queue::Recording> Queue::run_and_record(FunctionRef<void()> work) const {
  const auto held = hold();
  if (can_record_) log_.emplace();
  try {
    work();
  } catch (...) {
    log_.reset();
    throw;
  }
  const std::optional<Log> log = std::exchange(log_, std::nullopt);
  gk_recording* captured = log ? capture(*log) : nullptr;
  if (captured == nullptr) return std::nullopt;
  return Recording{own(captured, plugin_.forget), workspace_moves_};
}

bool Queue::replay(const Recording& recording) const {
  const auto held = hold();
  if (recording.workspace_moves != workspace_moves_) return false;
  check(await_strays());
  check(plugin_.replay(queue_, recording.captured.get()));
  return true;
}

std::shared_ptr<void> Queue::allocate(size_t bytes) const {
  const auto held = hold();
  void* address = nullptr;
  const auto allocate = [&] { return plugin_.allocate(queue_, bytes, &address); };
  if (const gk_error error = device_.between_captures(allocate)) {
    raise(Fault::Resource,
          cat("cannot allocate ", bytes, " bytes on the device: ", std::string_view(error)));
  }
  return own(address, plugin_.release);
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
    this->copy(GK_UPLOAD, memory.get(), constant.data, bytes);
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
