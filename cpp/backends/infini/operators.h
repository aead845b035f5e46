// The InfiniOps operators of this prefix, found by name and by the kinds of their arguments.
#pragma once

#include <infini/rt.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "backends/device/interface.h"

struct gk_call {
  virtual ~gk_call() = default;
  virtual void launch(void* stream, void* const* addresses) = 0;
};

namespace graphkiln::infini {

namespace rt = ::infini::rt;

struct Request {
  rt::Device device;
  int slot;
  std::span<const gk_argument> arguments;
  void* const* addresses;
};

// Whether INFINI_OPS_TRACE_CALLS asks the library to print each call.
bool tracing();

uint32_t slots(std::string_view name, rt::Device::Type type);

std::unique_ptr<gk_call> prepare(std::string_view name, const Request& request);

}  // namespace graphkiln::infini
