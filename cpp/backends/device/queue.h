#pragma once

#include <map>
#include <memory>
#include <string>
#include <tuple>

#include "backends/device/interface.h"
#include "base/system/fork.h"
#include "base/tensor/tensor.h"

namespace graphkiln::device {

// An open device and its one stream. Every run of a model queues its work there, in turns.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  Queue(const gk_plugin& plugin, const std::string& kind, int index);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue() { plugin_.close(queue_); }

  // Keeps other threads off the queue.
  std::unique_lock<Mutex> hold() const { return std::unique_lock(mutex_); }

  // Calls one of the plugin's functions, and returns its error if it has one.
  template <class Function>
  gk_error attempt(Function gk_plugin::* function, auto... arguments) const {
    const auto held = hold();
    return (plugin_.*function)(queue_, arguments...);
  }
  // The same, but throws the error.
  template <class Function>
  void ask(Function gk_plugin::* function, auto... arguments) const {
    if (const gk_error error = attempt(function, arguments...)) {
      raise(Fault::Resource, cat("the device reports: ", std::string_view(error)));
    }
  }

  // Takes charge of something that the plugin made.
  template <class T>
  std::shared_ptr<T> own(T* object, void (*gk_plugin::*destroy)(gk_queue*, T*)) const {
    return {object, [self = shared_from_this(), destroy](T* owned) {
              const auto held = self->hold();
              (self->plugin_.*destroy)(self->queue_, owned);
            }};
  }

  std::shared_ptr<void> allocate(size_t bytes) const;
  Tensor resident(const Tensor& constant) const;

 private:
  // Short constants are told apart by their bytes, and others by their address.
  using Key = std::tuple<const void*, size_t, std::string>;

  const gk_plugin& plugin_;
  gk_queue* queue_ = nullptr;
  mutable std::map<Key, std::weak_ptr<void>> residents_;
  mutable Mutex mutex_{[this] { abandon(residents_); }};
};

}  // namespace graphkiln::device
