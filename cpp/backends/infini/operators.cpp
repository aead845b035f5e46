#include "backends/infini/operators.h"

#include <infini/ops.h>

#include <cstdlib>
#include <tuple>
#include <utility>

#include "backends/infini/arguments.h"

namespace graphkiln::infini {
namespace {

namespace ops = ::infini::ops;
using rt::DataType;  // named by overloads.inc

// The headers define Make and active_implementation_indices, but only the library's copies know
// the implementations. A volatile pointer keeps the compiler from inlining the headers' bodies.
template <class Op>
uint32_t slots_of(rt::Device::Type type) {
  auto* volatile active = &ops::Operator<Op>::active_implementation_indices;
  uint32_t mask = 0;
  for (const size_t slot : active(type)) mask |= slot < 32 ? 1U << slot : 0;
  return mask;
}

template <class Op, class... Rest>
auto make(const ops::Config& config, const Tensor& first, const Rest&... rest) {
  using Make = std::unique_ptr<ops::Operator<Op>>(const ops::Config&, Tensor, const Rest&...);
  Make* volatile function = &ops::Operator<Op>::template Make<const Rest&...>;
  return function(config, first, rest...);
}

// Owns its operator, because the cache behind Operator::Call is unbounded and dies with its thread,
// taking device memory that a recording may still use. Only Call traces, so tracing goes through
// it.
template <class Op, class... Parameters>
class Call final : public gk_call {
 public:
  // Null if the arguments are meant for another overload.
  static std::unique_ptr<gk_call> match(const Request& request) {
    if (request.arguments.size() != sizeof...(Parameters)) return nullptr;
    const gk_argument* next = request.arguments.data();
    if (!(accepts<Parameters>(*next++) && ...)) return nullptr;
    return std::make_unique<Call>(request, std::index_sequence_for<Parameters...>{});
  }

  template <size_t... I>
  Call(const Request& request, std::index_sequence<I...> /*positions*/)
      : arguments_(decode<Parameters>(request.arguments[I], request.device)...) {
    config_.set_implementation_index(request.slot);
    if (tracing()) return;
    with(request.addresses, [&](const auto&... all) { operator_ = make<Op>(config_, all...); });
  }

  void launch(void* stream, void* const* addresses) override {
    ops::Handle handle;
    handle.set_stream(stream);
    with(addresses, [&](const auto&... all) {
      if (operator_) return (*operator_)(handle, all...);
      ops::Operator<Op>::Call(handle, config_, all...);
    });
  }

 private:
  void with(void* const* addresses, const auto& use) {
    std::apply([&](auto&... all) { (attach(all, addresses), ...), use(all...); }, arguments_);
  }

  std::tuple<Parameters...> arguments_;
  ops::Config config_;
  std::unique_ptr<ops::Operator<Op>> operator_;
};

struct Overload {
  std::string_view name;
  uint32_t (*slots)(rt::Device::Type);
  std::unique_ptr<gk_call> (*match)(const Request&);
};

const std::vector<Overload>& overloads() {
  static const std::vector<Overload> all = {
#define GK_OVERLOAD(Op, ...) {#Op, slots_of<ops::Op>, Call<ops::Op, __VA_ARGS__>::match},
#include "overloads.inc"  // written by CMake from what the prefix says it has built
  };
  return all;
}

}  // namespace

bool tracing() {
  static const bool enabled = [] {
    const char* value = std::getenv("INFINI_OPS_TRACE_CALLS");
    return value != nullptr && *value != '\0' && *value != '0';
  }();
  return enabled;
}

uint32_t slots(std::string_view name, rt::Device::Type type) {
  for (const Overload& overload : overloads()) {
    if (overload.name == name) return overload.slots(type);
  }
  return 0;
}

std::unique_ptr<gk_call> prepare(std::string_view name, const Request& request) {
  if (request.slot < 0 || request.slot >= 32 ||
      (slots(name, request.device.type()) >> request.slot & 1) == 0) {
    throw std::invalid_argument("InfiniOps has no " + std::string(name) + " in slot " +
                                std::to_string(request.slot) + " for this device");
  }
  for (const Overload& overload : overloads()) {
    if (overload.name != name) continue;
    if (auto call = overload.match(request)) return call;
  }
  throw std::invalid_argument("InfiniOps has no " + std::string(name) + " with these parameters");
}

}  // namespace graphkiln::infini
