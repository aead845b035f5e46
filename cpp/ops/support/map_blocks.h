// Elementwise loops for functions that are cheap enough to gain from vector instructions.

#pragma once

#include <tuple>

#include "base/simd_for.h"
#include "ops/support/broadcast.h"

namespace graphkiln {

inline constexpr int64_t kBlock = 32;

// Compilers vectorize bytes more readily than booleans.
template <class T>
using Lane = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

// An operand of a run, a block at a time. A repeated element is spread over one block.
template <class T>
class BlockReader {
 public:
  BlockReader(const void* data, int64_t step) : data_(static_cast<const T*>(data)), step_(step) {
    if (step == 0) repeated_.fill(*data_);
  }

  const T* at(int64_t first) const { return step_ == 0 ? repeated_.data() : data_ + first; }

 private:
  const T* data_;
  int64_t step_;
  std::array<T, kBlock> repeated_;
};

template <class Result, class... Ts, size_t... I>
void map_run_in_blocks(Run run, const auto& function, std::index_sequence<I...> indices) {
  auto* to = static_cast<Lane<Result>*>(run.result);
  const int64_t whole = run.count / kBlock * kBlock;
  const auto map = [to, whole, function](const auto&... readers) {
    for (int64_t first = 0; first < whole; first += kBlock) {
      const auto blocks = std::make_tuple(readers.at(first)...);
      simd_for(kBlock, [=](int64_t i) { to[first + i] = function(std::get<I>(blocks)[i]...); });
    }
  };
  if (whole > 0) map(BlockReader<Lane<Ts>>(run.operands[I], run.steps[I])...);
  run.count -= whole;
  run.result = to + whole;
  ((run.operands[I] = static_cast<const Ts*>(run.operands[I]) + whole * run.steps[I]), ...);
  map_run<Result, Ts...>(run, function, indices);
}

// As `map_elements`, a block at a time. `function` may be given a boolean as a byte.
template <class... Ts>
void map_blocks(const Tensor& result, const auto& function, const auto&... operands) {
  using Result = std::decay_t<decltype(function(Ts{}...))>;
  if constexpr ((std::is_arithmetic_v<Ts> && ...)) {
    for_each_run({result, dtype_of<Result>}, {{operands, dtype_of<Ts>}...}, [&](const Run& run) {
      map_run_in_blocks<Result, Ts...>(run, function, std::index_sequence_for<Ts...>{});
    });
  } else {
    map_elements<Ts...>(result, function, operands...);
  }
}

// As `widened`, but int32 is common enough to have kernels of its own.
inline DType widened_unless_int32(DType dtype) {
  return dtype == DType::Int32 ? dtype : widened(dtype);
}

}  // namespace graphkiln
