// The device interface on InfiniRT: devices, memory, copies, streams and graph capture.
#include <exception>
#include <stdexcept>
#include <string>
#include <vector>

#include "backends/infini/operators.h"

namespace rt = infini::rt;
namespace runtime = infini::rt::runtime;

struct gk_queue {
  rt::Device device;
  runtime::Stream stream{};
};

namespace graphkiln::infini {
namespace {

void check(runtime::Error status, const char* function) {
  if (status == runtime::kSuccess) return;
  throw std::runtime_error(std::string("InfiniRT's ") + function + " failed with status " +
                           std::to_string(static_cast<int>(status)));
}

// No exception may cross the C interface.
gk_error guarded(const auto& work) noexcept {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    message = message.substr(0, message.find("\nException raised from"));  // ATen's stack trace
  } catch (...) {
    message = "an unknown exception was thrown";
  }
  return message.c_str();
}

// InfiniRT keeps the current device per thread, and any thread may be the next to use a queue.
gk_error on(const gk_queue* queue, const auto& work) noexcept {
  return guarded([&] {
    rt::set_runtime_device_type(queue->device.type());
    check(runtime::SetDevice(queue->device.index()), "SetDevice");
    work();
  });
}

template <auto... kTypes>
std::vector<rt::Device::Type> listed(rt::List<kTypes...> /*types*/) {
  return {kTypes...};
}

std::vector<rt::Device::Type> built_types() { return listed(rt::ActiveDevices<gk_queue>{}); }

const std::string& kinds() {
  static const std::string names = [] {
    std::string joined;
    for (const auto type : built_types()) {
      joined.append(joined.empty() ? "" : " ").append(rt::Device::StringFromType(type));
    }
    return joined;
  }();
  return names;
}

// InfiniRT aborts on a name it does not know, and ignores a type that it was not built for.
rt::Device::Type select_type(const std::string& kind) {
  for (const auto type : built_types()) {
    if (rt::Device::StringFromType(type) != kind) continue;
    rt::set_runtime_device_type(type);
    if (rt::runtime_device_type() == type) return type;
    throw std::runtime_error("the InfiniRT in use was built without " + kind +
                             ", unlike the one that Graphkiln was built against");
  }
  throw std::runtime_error("this InfiniRT was built without " + kind + "; it has: " + kinds());
}

int count_devices(const std::string& kind) {
  int devices = 0;
  const runtime::Error status = runtime::GetDeviceCount(&devices);
  if (status == runtime::kSuccess && devices > 0) return devices;
  throw std::runtime_error(
      "InfiniRT finds no " + kind + " device (GetDeviceCount gave status " +
      std::to_string(static_cast<int>(status)) +
      "). Check that its driver is installed and loaded, and that this process may use the device");
}

gk_error count(const char* kind, int32_t* devices) {
  return guarded([&] {
    select_type(kind);
    *devices = count_devices(kind);
  });
}

gk_error open(const char* kind, int32_t index, gk_queue** queue) {
  return guarded([&] {
    auto opened = std::make_unique<gk_queue>(gk_queue{{select_type(kind), index}});
    if (const int devices = count_devices(kind); index < 0 || index >= devices) {
      throw std::runtime_error("there is no " + opened->device.ToString() + "; InfiniRT finds " +
                               std::to_string(devices) + " of that kind, numbered from 0");
    }
    check(runtime::SetDevice(index), "SetDevice");
    check(runtime::StreamCreate(&opened->stream), "StreamCreate");
    *queue = opened.release();
  });
}

void synchronize(const gk_queue* queue) {
  check(runtime::StreamSynchronize(queue->stream), "StreamSynchronize");
}

void close(gk_queue* queue) {
  on(queue, [&] { runtime::StreamDestroy(queue->stream); });
  delete queue;
}

gk_error allocate(gk_queue* queue, size_t bytes, void** address) {
  return on(queue, [&] { check(runtime::Malloc(address, bytes), "Malloc"); });
}

void release(gk_queue* queue, void* address) {
  on(queue, [&] {
    runtime::StreamSynchronize(queue->stream);
    runtime::Free(address);
  });
}

gk_error copy(gk_queue* queue, int32_t direction, void* to, const void* from, size_t bytes) {
  return on(queue, [&] {
    const auto kind = direction == GK_UPLOAD     ? runtime::kMemcpyHostToDevice
                      : direction == GK_DOWNLOAD ? runtime::kMemcpyDeviceToHost
                                                 : runtime::kMemcpyDeviceToDevice;
    if (runtime::MemcpyAsync(to, from, bytes, kind, queue->stream) != runtime::kSuccess) {
      synchronize(queue);  // some runtimes have no asynchronous copy
      check(runtime::Memcpy(to, from, bytes, kind), "Memcpy");
    }
    if (direction != GK_ON_DEVICE) synchronize(queue);
  });
}

gk_error wait(gk_queue* queue) {
  return on(queue, [&] { synchronize(queue); });
}

gk_error drain(gk_queue* queue) {
  return on(queue, [] { check(runtime::DeviceSynchronize(), "DeviceSynchronize"); });
}

uint32_t slots_on(gk_queue* queue, const char* name) { return slots(name, queue->device.type()); }

gk_error prepare_on(gk_queue* queue, const char* name, int32_t slot, const gk_argument* arguments,
                    size_t count, void* const* addresses, gk_call** call) {
  return on(queue, [&] {
    *call = prepare(name, {queue->device, slot, {arguments, count}, addresses}).release();
  });
}

gk_error launch(gk_queue* queue, gk_call* call, void* const* addresses) {
  return on(queue, [&] { call->launch(queue->stream, addresses); });
}

void discard(gk_queue* queue, gk_call* call) {
  const std::unique_ptr<gk_call> owned(call);
  wait(queue);  // it may own memory that queued work uses
}

#ifdef GK_INFINIRT_HAS_GRAPHS

gk_error begin_recording(gk_queue* queue) {
  if (queue->device.type() == rt::Device::Type::kCpu) return "the CPU has no graph capture";
  if (tracing()) return "a replay would not be traced";
  return on(queue, [&] {
    const auto mode = runtime::StreamCaptureMode::kStreamCaptureModeThreadLocal;
    check(runtime::StreamBeginCapture(queue->stream, mode), "StreamBeginCapture");
  });
}

// Some runtimes' executable graphs live only as long as the graph they were made from.
struct Recording {
  runtime::Graph graph{};
  runtime::GraphExec executable{};

  Recording() = default;
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() {
    if (executable != nullptr) runtime::GraphExecDestroy(executable);
    if (graph != nullptr) runtime::GraphDestroy(graph);
  }
};

gk_error end_recording(gk_queue* queue, gk_recording** recording) {
  return on(queue, [&] {
    auto made = std::make_unique<Recording>();
    check(runtime::StreamEndCapture(queue->stream, &made->graph), "StreamEndCapture");
    check(runtime::GraphInstantiate(&made->executable, made->graph), "GraphInstantiate");
    *recording = reinterpret_cast<gk_recording*>(made.release());
  });
}

gk_error replay(gk_queue* queue, gk_recording* recording) {
  return on(queue, [&] {
    const auto* recorded = reinterpret_cast<Recording*>(recording);
    check(runtime::GraphLaunch(recorded->executable, queue->stream), "GraphLaunch");
  });
}

void forget(gk_queue* queue, gk_recording* recording) {
  const std::unique_ptr<Recording> owned(reinterpret_cast<Recording*>(recording));
  wait(queue);
}

#else

constexpr gk_error kNoGraphs = "this InfiniRT has no graph capture";
gk_error begin_recording(gk_queue* /*queue*/) { return kNoGraphs; }
gk_error end_recording(gk_queue* /*queue*/, gk_recording** /*recording*/) { return kNoGraphs; }
gk_error replay(gk_queue* /*queue*/, gk_recording* /*recording*/) { return kNoGraphs; }
void forget(gk_queue* /*queue*/, gk_recording* /*recording*/) {}

#endif

const gk_plugin* plugin() {
  static const gk_plugin table = {.version = GK_INTERFACE_VERSION,
                                  .kinds = kinds().c_str(),
                                  .count = count,
                                  .open = open,
                                  .close = close,
                                  .allocate = allocate,
                                  .release = release,
                                  .copy = copy,
                                  .wait = wait,
                                  .drain = drain,
                                  .slots = slots_on,
                                  .prepare = prepare_on,
                                  .launch = launch,
                                  .discard = discard,
                                  .begin_recording = begin_recording,
                                  .end_recording = end_recording,
                                  .replay = replay,
                                  .forget = forget};
  return &table;
}

}  // namespace
}  // namespace graphkiln::infini

const gk_plugin* graphkiln_device_plugin() { return graphkiln::infini::plugin(); }
