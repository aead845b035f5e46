#pragma once

#include <array>
#include <span>
#include <string_view>
#include <utility>

#include "base/function_ref.h"
#include "base/tensor/tensor.h"
#include "graph/dim.h"

namespace graphkiln {

// Consecutive elements of a result, and where each operand holds its side of them.
struct Run {
  static constexpr size_t kMostOperands = 4;
  int64_t first, count;
  std::array<int64_t, kMostOperands> offsets, steps;
};

// Covers `result` with runs, in parallel, broadcasting the operands to its shape.
void for_each_run(const Tensor& result, std::span<const Tensor* const> operands,
                  FunctionRef<void(const Run&)> body);

template <class... Ts, class Result, size_t... I>
void map_run(Run run, Result* to, const auto& function, const Tensor* const* operands,
             std::index_sequence<I...>) {
  const std::array<const void*, sizeof...(I)> from{operands[I]->data...};
  for (int64_t i = 0; i < run.count; ++i) {
    to[run.first + i] =
        function(static_cast<const Ts*>(from[I])[run.offsets[I] + i * run.steps[I]]...);
  }
}

// Sets each element of `result` to `function` of the broadcast operands' elements, whose types are
// `Ts`. The result may be one of the operands.
template <class... Ts>
void map_elements(const Tensor& result, const auto& function, const auto&... operands) {
  (operands.expect(dtype_of<Ts>), ...);
  auto* to = result.as<std::decay_t<decltype(function(Ts{}...))>>();
  const std::array tensors{&operands...};
  for_each_run(result, tensors, [&](const Run& run) {
    map_run<Ts...>(run, to, function, tensors.data(), std::index_sequence_for<Ts...>{});
  });
}

// Checks that `shape` broadcasts to `target` without enlarging it. `what` names it in the error.
void expect_broadcasts_to(const Dims& shape, const Dims& target, std::string_view what);

}  // namespace graphkiln
