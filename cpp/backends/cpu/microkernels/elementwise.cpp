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

template <class Function>
constexpr ElementRoutines::Routine routine(const char* name, Function) {
  if constexpr (std::is_invocable_v<Function, Vec>) {
    return {name, apply<Function, 0>, 1};
  } else if constexpr (std::is_invocable_v<Function, Vec, Vec>) {
    return {name, apply<Function, 0, 1>, 2};
  } else {
    return {name, apply<Function, 0, 1, 2>, 3};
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

constexpr ElementRoutines::Routine kRoutines[] = {
    routine("Add", [](Vec a, Vec b) { return a + b; }),
    routine("Sub", [](Vec a, Vec b) { return a - b; }),
    routine("Mul", [](Vec a, Vec b) { return a * b; }),
    routine("Div", [](Vec a, Vec b) { return a / b; }),
    routine("Min", [](Vec a, Vec b) { return smaller(a, b); }),
    routine("Max", [](Vec a, Vec b) { return larger(a, b); }),
    routine("PRelu", [](Vec x, Vec slope) { return x < 0 ? x * slope : x; }),
    routine("MulAdd", [](Vec a, Vec b, Vec c) { return rounded(a * b) + c; }),
    routine("MulSigmoid", [](Vec a, Vec b) { return a * sigmoid(b); }),
    routine("Clip", [](Vec x, Vec low, Vec high) { return at_most(at_least(x, low), high); }),
    routine("Neg", [](Vec x) { return -x; }),
    routine("Abs", [](Vec x) { return abs(x); }),
    routine("Sqrt", [](Vec x) { return sqrt(x); }),
    routine("Exp", [](Vec x) { return exp(x); }),
    routine("Log", [](Vec x) { return log(x); }),
    routine("Sin", [](Vec x) { return wave<0>(x); }),
    routine("Cos", [](Vec x) { return wave<1>(x); }),
    routine("Softplus", [](Vec x) { return softplus(x); }),
    routine("RoundToFloat16", [](Vec x) { return round_to_float16(x); }),
    routine("RoundToBFloat16", [](Vec x) { return round_to_bfloat16(x); }),
    routine("Erf", [](Vec x) { return erf(x); }),
    routine("Tanh", [](Vec x) { return tanh(x); }),
    routine("Sigmoid", [](Vec x) { return sigmoid(x); }),
    routine("Gelu", [](Vec x) { return gelu(x); }),
    routine("TanhGelu", [](Vec x) { return tanh_gelu(x); }),
    routine("HardSwish", [](Vec x) { return x * clamp(x * (1.0F / 6) + 0.5F, 0, 1); }),
    routine("Expm1", [](Vec x) { return expm1(x); }),
    routine("Log1p", [](Vec x) { return x == 0 ? x : log1p(x); }),
    routine("Erfc", [](Vec x) { return erfc(x); }),
    routine("Round", [](Vec x) { return round(x); }),
    routine("Floor", [](Vec x) { return floor(x); }),
    routine("Ceil", [](Vec x) { return -floor(-x); }),
    routine("Sign", [](Vec x) { return abs(x) > 0 ? with_sign_of(splat(1), x) : x; }),
    routine("Pow", [](Vec x, Vec y) { return pow(x, y); }),
    // Truth is a mask of all ones.
    routine("Less", [](Vec a, Vec b) { return from_bits(a < b); }),
    routine("LessOrEqual", [](Vec a, Vec b) { return from_bits(a <= b); }),
    routine("Equal", [](Vec a, Vec b) { return from_bits(a == b); }),
    routine("Where", [](Vec mask, Vec a, Vec b) { return bits(mask) != 0 ? a : b; }),
    routine("RoughGelu", [](Vec x) { return rough_gelu(x); }),
    routine("Asin", [](Vec x) { return asin(x); }),
    routine("Acos", [](Vec x) { return acos(x); }),
};

}  // namespace

template <>
ElementRoutines built_for<ElementRoutines, kIsa>() {
  constexpr ElementRoutines kTable{kRoutines};
  return kTable;
}

}  // namespace graphkiln::cpu
