// A device plugin for tests, as unforgiving as an accelerator. Its addresses fault when the host
// touches them, its work runs only when something waits for it, and it can record and replay.
// stand_ins.py says which operators it has, and which of a real prefix's hazards each one carries.
#include <Python.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backends/device/interface.h"

using Work = std::vector<std::function<gk_error()>>;

// As in stand_ins.py.
enum Trait { kAllocates = 1, kThreadHandle = 2, kDefaultStream = 4, kSideStream = 8 };

struct Device {
  std::atomic<int> captures = 0;      // now open
  std::atomic<int> disturbances = 0;  // a capture fails if this changes under it
  std::mutex mutex;
  Work side_stream;  // which keeps no order with any queue
};

struct gk_queue {
  Device* device = nullptr;
  Work pending{};
  std::optional<Work> recorded{};
  int disturbances = 0;     // the device's, when the capture began
  long long workspace = 0;  // its size. Growing frees the old block
};

struct gk_call {
  long long handle;  // of the Python side
  long long traits;
  long long workspace;
  size_t tensors;
  bool spoilt;
};

struct gk_recording {
  Work work;
};

extern "C" {
struct {
  std::atomic<int64_t> uploaded_bytes, downloaded_bytes, allocations, live_bytes, replays, prepared,
      calls, recordings, failed_recordings, drains;
} hidden_counters;
int hidden_signal;                 // arrives when the next recording begins
std::atomic<int> hidden_pause_ms;  // the next recording stays open this long; then it is zero
std::atomic<int> hidden_paused;
}

namespace {

Device devices[2];
std::mutex blocks_mutex;
std::map<const char*, std::vector<char>> blocks;  // the real bytes behind each device address

// The real address, and how many bytes may be used from there.
std::pair<char*, size_t> reveal(const void* address) {
  const std::lock_guard lock(blocks_mutex);
  auto block = blocks.upper_bound(static_cast<const char*>(address));
  if (block == blocks.begin()) abort();
  const size_t offset = static_cast<const char*>(address) - (--block)->first;
  if (offset >= block->second.size()) abort();
  return {block->second.data() + offset, block->second.size() - offset};
}

char* reveal(const void* address, size_t bytes) {
  const auto [real, room] = reveal(address);
  if (bytes > room) abort();
  return real;
}

// Calls a function of stand_ins, which returns a number or a message.
gk_error ask(long long* number, const char* function, const char* format, auto... arguments) {
  thread_local std::string message;
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* module = PyImport_ImportModule("stand_ins");
  PyObject* reply = module ? PyObject_CallMethod(module, function, format, arguments...) : nullptr;
  if (reply == nullptr) PyErr_Print(), abort();
  const bool failed = PyUnicode_Check(reply);
  if (failed) message = PyUnicode_AsUTF8(reply);
  if (!failed && number != nullptr) *number = PyLong_AsLongLong(reply);
  Py_DECREF(reply);
  Py_DECREF(module);
  PyGILState_Release(state);
  return failed ? message.c_str() : nullptr;
}

gk_error enqueue(gk_queue* queue, const std::function<gk_error()>& work) {
  (queue->recorded ? *queue->recorded : queue->pending).push_back(work);
  return nullptr;
}

gk_error run(const Work& works) {
  for (const auto& work : works) {
    if (gk_error error = work()) return error;
  }
  return nullptr;
}

gk_error finish(gk_queue* queue) {
  if (queue->recorded) abort();  // waiting is not allowed while recording
  return run(std::exchange(queue->pending, {}));
}

gk_error finish_side_stream(Device& device) {
  std::unique_lock lock(device.mutex);
  const Work works = std::exchange(device.side_stream, {});
  lock.unlock();
  return run(works);
}

// Work on CUDA's default stream, or a wait for the whole device, fails during a capture and ends
// it.
bool disturbs(Device& device) {
  if (device.captures == 0) return false;
  ++device.disturbances;
  return true;
}

gk_error drain(gk_queue* queue) {
  ++hidden_counters.drains;
  if (disturbs(*queue->device)) return "a stream is capturing";
  if (gk_error error = finish_side_stream(*queue->device)) return error;
  return finish(queue);
}

gk_error count(const char* /*kind*/, int32_t* number) {
  *number = std::size(devices);
  return nullptr;
}

gk_error open_queue(const char* kind, int32_t index, gk_queue** queue) {
  if (index >= std::ssize(devices)) return "there is no such device";
  if (gk_error error = ask(nullptr, "open_device", "si", kind, index)) return error;
  *queue = new gk_queue{.device = &devices[index]};
  return nullptr;
}

gk_error allocate(gk_queue* /*queue*/, size_t bytes, void** address) {
  if (bytes > size_t{1} << 30) return "out of memory";
  *address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*address == MAP_FAILED) return "out of memory";
  const std::lock_guard lock(blocks_mutex);
  blocks[static_cast<char*>(*address)].assign(bytes, '\xff');  // NaN to whoever reads it unwritten
  ++hidden_counters.allocations;
  hidden_counters.live_bytes += static_cast<int64_t>(bytes);
  return nullptr;
}

void release(gk_queue* queue, void* address) {
  finish(queue);
  disturbs(*queue->device);
  finish_side_stream(*queue->device);
  const std::lock_guard lock(blocks_mutex);
  const size_t bytes = blocks.at(static_cast<char*>(address)).size();
  blocks.erase(static_cast<char*>(address));
  munmap(address, bytes);
  hidden_counters.live_bytes -= static_cast<int64_t>(bytes);
}

gk_error copy(gk_queue* queue, int32_t direction, void* to, const void* from, size_t bytes) {
  enqueue(queue, [=]() -> gk_error {
    std::memcpy(direction == GK_DOWNLOAD ? to : reveal(to, bytes),
                direction == GK_UPLOAD ? from : reveal(from, bytes), bytes);
    return nullptr;
  });
  if (direction == GK_ON_DEVICE) return nullptr;
  (direction == GK_UPLOAD ? hidden_counters.uploaded_bytes : hidden_counters.downloaded_bytes) +=
      static_cast<int64_t>(bytes);
  return finish(queue);
}

uint32_t slots(gk_queue* /*queue*/, const char* name) {
  long long mask = 0;
  ask(&mask, "slots", "s", name);
  return mask;
}

gk_error prepare(gk_queue* queue, const char* name, int32_t slot, const gk_argument* arguments,
                 size_t count, void* const* /*addresses*/, gk_call** call) {
  if (queue->recorded) abort();  // a real operator may allocate here
  gk_call made{};
  for (size_t i = 0; i < count; ++i) made.tensors += arguments[i].kind == GK_TENSOR;
  if (gk_error error = ask(&made.handle, "prepare", "siKn", name, slot, arguments, count)) {
    return error;
  }
  ask(&made.traits, "traits", "si", name, slot);
  ask(&made.workspace, "workspace", "L", made.handle);
  // InfiniOps does not check that the upload of an operator's shapes and strides succeeded.
  made.spoilt = (made.traits & kAllocates) != 0 && disturbs(*queue->device);
  ++hidden_counters.prepared;
  *call = new gk_call(made);
  return nullptr;
}

// A thread's cuBLAS handle is made at its first use, for the device of that moment.
bool has_handle(const gk_queue* queue) {
  thread_local const Device* const owner = disturbs(*queue->device) ? nullptr : queue->device;
  return owner == queue->device;
}

gk_error launch(gk_queue* queue, gk_call* call, void* const* addresses) {
  ++hidden_counters.calls;
  Device& device = *queue->device;
  if (call->spoilt || ((call->traits & kThreadHandle) != 0 && !has_handle(queue))) {
    return nullptr;  // nor does it check that a kernel started
  }
  if ((call->traits & kDefaultStream) != 0 && disturbs(device)) return "a stream is capturing";
  if (call->workspace > queue->workspace) {
    if (gk_error error = finish(queue)) return error;
    queue->workspace = call->workspace;
  }
  const auto work = [queue, call = *call, workspace = queue->workspace,
                     hidden = std::vector(addresses, addresses + call->tensors)] {
    if (call.workspace > 0 && workspace != queue->workspace) return "its workspace was freed";
    std::vector<std::pair<char*, size_t>> real;
    for (const void* address : hidden) real.push_back(reveal(address));
    return ask(nullptr, "launch", "LK", call.handle, real.data());
  };
  if ((call->traits & kSideStream) == 0) return enqueue(queue, work);
  // It loses every race: it overtakes what is queued, and otherwise lags behind what comes next.
  std::unique_lock lock(device.mutex);
  device.side_stream.emplace_back(work);
  lock.unlock();
  return queue->pending.empty() ? nullptr : finish_side_stream(device);
}

void discard(gk_queue* queue, gk_call* call) {
  finish(queue);
  if ((call->traits & kAllocates) != 0) disturbs(*queue->device);
  delete call;
}

gk_error begin_recording(gk_queue* queue) {
  if (hidden_signal != 0) {
    raise(std::exchange(hidden_signal, 0));
    usleep(150'000);  // until the run next looks for signals
  }
  queue->recorded.emplace();
  queue->disturbances = queue->device->disturbances;
  ++queue->device->captures;
  if (const int pause = hidden_pause_ms.exchange(0)) {
    hidden_paused = 1;
    usleep(1000 * pause);
    hidden_paused = 0;
  }
  return nullptr;
}

gk_error end_recording(gk_queue* queue, gk_recording** recording) {
  --queue->device->captures;
  Work work = *std::exchange(queue->recorded, std::nullopt);
  if (queue->disturbances != queue->device->disturbances) {
    ++hidden_counters.failed_recordings;
    return "the capture was invalidated";
  }
  ++hidden_counters.recordings;
  *recording = new gk_recording{std::move(work)};
  return nullptr;
}

gk_error replay(gk_queue* queue, gk_recording* recording) {
  ++hidden_counters.replays;
  for (const auto& work : recording->work) enqueue(queue, work);
  return nullptr;
}

}  // namespace

const gk_plugin* graphkiln_device_plugin() {
  static gk_plugin table = {
      .version = GK_INTERFACE_VERSION + VERSION_SKEW,
      .kinds = nullptr,
      .count = count,
      .open = open_queue,
      .close = [](gk_queue* queue) { delete queue; },
      .allocate = allocate,
      .release = release,
      .copy = copy,
      .wait = finish,
      .drain = drain,
      .slots = slots,
      .prepare = prepare,
      .launch = launch,
      .discard = discard,
      .begin_recording = begin_recording,
      .end_recording = end_recording,
      .replay = replay,
      .forget = [](gk_queue* /*queue*/, gk_recording* recording) { delete recording; }};
  const char* kinds = getenv("HIDDEN_KINDS");
  table.kinds = kinds != nullptr ? kinds : "hidden";
  return &table;
}
