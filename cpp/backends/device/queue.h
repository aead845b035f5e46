#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "backends/device/interface.h"
#include "backends/device/shared_device.h"
#include "base/system/fork.h"
#include "base/tensor/tensor.h"

namespace graphkiln::device {

// The operators and slots whose work keeps no order with the stream that they are given.
using Strays = std::set<std::pair<std::string, int>>;

// An open device and its one stream. Every run of a model queues its work there, in turns.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  // An operator prepared for fixed shapes and strides.
  struct Call {
    uint64_t serial = 0;  // no other call of the queue has had it
    std::shared_ptr<gk_call> prepared;
    size_t tensors = 0;
    bool strays = false;
    bool may_move_workspace = false;  // until its first launch
  };
  struct Recording {
    std::shared_ptr<gk_recording> captured;
    uint64_t workspace_moves = 0;
  };

  Queue(const gk_plugin& plugin, const std::string& kind, int index, Strays strays);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  const std::pair<std::string, int> identity;  // its kind and index

  // Keeps other threads off the queue.
  std::unique_lock<Mutex> hold() const { return std::unique_lock(mutex_); }

  // Each of these follows all that came before. An upload or a download has then finished.
  void copy(int32_t direction, void* to, const void* from, size_t bytes) const;
  void launch(Call& call, void* const* addresses) const;
  void wait() const;
  // Waits for the other streams of the device too.
  void drain() const;

  // The one call that all share who ask with this description while it lives. It starts unprepared.
  std::shared_ptr<Call> call_for(const std::string& description) const;
  void prepare(Call& call, const char* name, int slot, std::span<const gk_argument> arguments,
               void* const* addresses) const;
  bool is_recordable(const char* name, int slot) const;

  // Runs `work`, and then captures the launches and copies that it made, if the device can. So the
  // libraries have made their handles and workspaces by then, which they may not do in a capture.
  std::optional<Recording> run_and_record(FunctionRef<void()> work) const;
  // False, with nothing run, if the recording may point into a workspace that has since moved.
  bool replay(const Recording& recording) const;

  std::shared_ptr<void> allocate(size_t bytes) const;
  Tensor resident(const Tensor& constant) const;

 private:
  // Short constants are told apart by their bytes, and others by their address.
  using Key = std::tuple<const void*, size_t, std::string>;

  using Log = std::vector<std::function<gk_error()>>;

  // Takes charge of something that the plugin made.
  template <class T>
  std::shared_ptr<T> own(T* object, void (*destroy)(gk_queue*, T*)) const;
  gk_error await_strays() const;
  gk_recording* capture(const Log& log) const;

  const gk_plugin& plugin_;
  SharedDevice& device_;
  const Strays strays_;
  gk_queue* queue_ = nullptr;
  mutable bool strays_are_running_ = false;
  mutable bool can_record_ = true;
  mutable uint64_t workspace_moves_ = 0;
  mutable std::optional<Log> log_;  // of the work that is about to be captured
  mutable std::map<Key, std::weak_ptr<void>> residents_;
  mutable std::unordered_map<std::string, std::weak_ptr<Call>> calls_;
  mutable uint64_t serials_ = 0, next_sweep_ = 0;
  mutable Mutex mutex_{[this] { abandon(residents_, calls_, log_); }};
};

}  // namespace graphkiln::device
