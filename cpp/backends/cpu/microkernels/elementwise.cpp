#include "backends/cpu/microkernels/elementwise.h"

#include "backends/cpu/microkernels/functions.h"
#include "backends/cpu/microkernels/narrow_floats.h"

namespace graphkiln::cpu {
namespace {

using namespace GRAPHKILN_ISA;

template <class Function, int... I>
[[gnu::flatten]] void apply(const Strip* operands, float* out, int64_t out_stride, int64_t rows,
                            int64_t columns) {
  const Strip strips[] = {operands[I]...};
  // A repeated number is read from a vector of its copies, at an index that is masked to zero.
  const int64_t masks[] = {(strips[I].repeats ? 0 : -1)...};
  alignas(Vec) float copies[sizeof...(I)][kLanes];
  for (int64_t row = 0; row < rows; ++row, out += out_stride) {
    const auto start = [&](int i) -> const float* {
      const float* data = strips[i].data + row * strips[i].row_stride;
      if (!strips[i].repeats) return data;
      store(copies[i], splat(*data));
      return copies[i];
    };
    const float* const starts[] = {start(I)...};
    for_vectors(columns, [&](int64_t c, int64_t lanes) {
      store(out + c, Function()(load(starts[I] + (c & masks[I]), lanes)...), lanes);
    });
  }
}

struct Routine {
  ElementRoutines::Apply apply;
  int arity;
};

template <class Function>
Routine routine(Function) {
  if constexpr (std::is_invocable_v<Function, Vec>) {
    return {apply<Function, 0>, 1};
  } else if constexpr (std::is_invocable_v<Function, Vec, Vec>) {
    return {apply<Function, 0, 1>, 2};
  } else {
    return {apply<Function, 0, 1, 2>, 3};
  }
}

// Keeps a product from being fused into a sum. A model may rely on its rounding, as in
// Floor(x * scale + shift).
GRAPHKILN_INLINE Vec rounded(Vec product) {
#if defined(__x86_64__)
  asm("" : "+v"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#endif
  return product;
}

Routine find(Opcode opcode) {
  switch (opcode) {
    case Opcode::Add: return routine([](Vec a, Vec b) { return a + b; });
    case Opcode::Sub: return routine([](Vec a, Vec b) { return a - b; });
    case Opcode::Mul: return routine([](Vec a, Vec b) { return a * b; });
    case Opcode::Div: return routine([](Vec a, Vec b) { return a / b; });
    case Opcode::Min: return routine([](Vec a, Vec b) { return smaller(a, b); });
    case Opcode::Max: return routine([](Vec a, Vec b) { return larger(a, b); });
    case Opcode::PRelu: return routine([](Vec x, Vec slope) { return x < 0 ? x * slope : x; });
    case Opcode::MulAdd: return routine([](Vec a, Vec b, Vec c) { return rounded(a * b) + c; });
    case Opcode::Clip:
      return routine([](Vec x, Vec low, Vec high) { return at_most(at_least(x, low), high); });
    case Opcode::Neg: return routine([](Vec x) { return -x; });
    case Opcode::Abs: return routine([](Vec x) { return abs(x); });
    case Opcode::Sqrt: return routine([](Vec x) { return sqrt(x); });
    case Opcode::Exp: return routine([](Vec x) { return exp(x); });
    case Opcode::Log: return routine([](Vec x) { return log(x); });
    case Opcode::Sin: return routine([](Vec x) { return wave<0>(x); });
    case Opcode::Cos: return routine([](Vec x) { return wave<1>(x); });
    case Opcode::Softplus: return routine([](Vec x) { return softplus(x); });
    case Opcode::RoundToFloat16: return routine([](Vec x) { return round_to_float16(x); });
    case Opcode::RoundToBFloat16: return routine([](Vec x) { return round_to_bfloat16(x); });
    case Opcode::Erf: return routine([](Vec x) { return erf(x); });
    case Opcode::Tanh: return routine([](Vec x) { return tanh(x); });
    case Opcode::Sigmoid: return routine([](Vec x) { return sigmoid(x); });
    case Opcode::Gelu: return routine([](Vec x) { return gelu(x); });
    case Opcode::TanhGelu: return routine([](Vec x) { return tanh_gelu(x); });
    case Opcode::HardSwish:
      return routine([](Vec x) { return x * clamp(x * (1.0F / 6) + 0.5F, 0, 1); });
  }
  return {};
}

}  // namespace

template <>
ElementRoutines ElementRoutines::built_for<kIsa>() {
  return {[](Opcode opcode) { return cpu::find(opcode).apply; },
          [](Opcode opcode) { return cpu::find(opcode).arity; }};
}

}  // namespace graphkiln::cpu
