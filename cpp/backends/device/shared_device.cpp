#include "backends/device/shared_device.h"

#include <chrono>
#include <map>
#include <semaphore>
#include <thread>
#include <tuple>

#include "base/lazily.h"

namespace graphkiln::device {
namespace {

using namespace std::chrono_literals;

constexpr auto kLongestWaitToCapture = 20ms;

}  // namespace

// A thread that runs work for others, one at a time. It lives as long as the process.
class SharedDevice::Deputy {
 public:
  Deputy() {
    std::thread([this] {
      for (;;) {
        asked_.acquire();
        error_ = (*work_)();
        answered_.release();
      }
    }).detach();
  }

  gk_error run(Work work) {
    work_ = &work;
    asked_.release();
    answered_.acquire();
    if (error_ == nullptr) return nullptr;
    thread_local std::string message;  // the plugin's own lasts only until the deputy's next call
    message = error_;
    return message.c_str();
  }

 private:
  const Work* work_ = nullptr;
  gk_error error_ = nullptr;
  std::binary_semaphore asked_{0}, answered_{0};
};

SharedDevice::SharedDevice(std::string kind, int index) : kind_(std::move(kind)), index_(index) {}

SharedDevice& SharedDevice::of(const gk_plugin& plugin, const std::string& kind, int index) {
  struct Registry {
    std::map<std::tuple<const gk_plugin*, std::string, int>, SharedDevice*> devices;
    Mutex mutex{[this] { abandon(devices); }};
  };
  Registry& registry = *lazily([] { return std::make_unique<Registry>(); });
  const std::scoped_lock lock(registry.mutex);
  SharedDevice*& device = registry.devices[{&plugin, kind, index}];
  if (device == nullptr) device = new SharedDevice(kind, index);
  return *device;
}

gk_error SharedDevice::between_captures(Work work) {
  std::unique_lock lock(capturing_);
  ++busy_;
  lock.unlock();
  const std::unique_ptr<std::atomic<int>, decltype([](auto* busy) { --*busy; })> leave(&busy_);
  return work();
}

void SharedDevice::capture(FunctionRef<void()> work) {
  const std::scoped_lock lock(capturing_);
  const auto deadline = std::chrono::steady_clock::now() + kLongestWaitToCapture;
  while (busy_ > 0) {
    if (std::chrono::steady_clock::now() > deadline) return;
    std::this_thread::sleep_for(50us);
  }
  work();
}

gk_error SharedDevice::on_own_thread(Work work) {
  thread_local std::map<std::string, int> first_index;
  if (first_index.try_emplace(kind_, index_).first->second == index_) return work();
  const std::scoped_lock lock(deputing_);
  if (deputy_ == nullptr) deputy_ = new Deputy;
  return deputy_->run(work);
}

}  // namespace graphkiln::device
