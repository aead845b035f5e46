#pragma once

#include <array>
#include <span>
#include <string_view>
#include <utility>

#include "base/function_ref.h"
#include "base/tensor/tensor.h"
#include "graph/dim.h"

namespace graphkiln {

// A rectangle in the last two axes of some layouts of one shape.
struct Tile {
  int64_t plane, row, column, rows, columns;

  int64_t offset_in(const Layout& layout) const {
    const size_t outer = layout.rank() - 2;
    return offset_of(layout, plane, outer) + row * layout.strides[outer] +
           column * layout.strides.back();
  }
};

// Covers a shape of two axes or more with tiles of at most `size` elements, in parallel.
void for_each_tile(const Shape& shape, int64_t size, int64_t element_work,
                   FunctionRef<void(const Tile&)> body);

// A tensor, and the type in which a kernel sees its elements.
struct Widened {
  const Tensor& tensor;
  DType dtype = tensor.dtype;
  bool saturate = true;  // as for `convert`, if it is a result
};

// Consecutive elements of a result, and each operand's side of them.
struct Run {
  static constexpr size_t kMostOperands = 4;
  int64_t count;
  void* result;
  std::array<const void*, kMostOperands> operands;
  std::array<int64_t, kMostOperands> steps;  // one, or zero for an element that is repeated
};

// Covers `result` with runs, in parallel, broadcasting the operands to its shape. Elements are
// converted a run at a time.
void for_each_run(const Widened& result, std::initializer_list<Widened> operands,
                  FunctionRef<void(const Run&)> body);

template <class Result, class... Ts, size_t... I>
void map_run(Run run, const auto& function, std::index_sequence<I...>) {
  auto* to = static_cast<Result*>(run.result);
  for (int64_t i = 0; i < run.count; ++i)
    to[i] = function(static_cast<const Ts*>(run.operands[I])[i * run.steps[I]]...);
}

// Sets each element of `result` to `function` of the broadcast operands' elements, converted to
// `Ts`. The result may be one of the operands.
template <class... Ts>
void map_elements(const Tensor& result, const auto& function, const auto&... operands) {
  using Result = std::decay_t<decltype(function(Ts{}...))>;
  for_each_run({result, dtype_of<Result>}, {{operands, dtype_of<Ts>}...}, [&](const Run& run) {
    map_run<Result, Ts...>(run, function, std::index_sequence_for<Ts...>{});
  });
}

// Checks that `shape` broadcasts to `target` without enlarging it. `what` names it in the error.
void expect_broadcasts_to(const Dims& shape, const Dims& target, std::string_view what);

}  // namespace graphkiln
