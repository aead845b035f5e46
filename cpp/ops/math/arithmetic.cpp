// Arithmetic on broadcast operands.

#include "base/tensor/convert.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/support/map_blocks.h"
#include "ops/support/scalar_math.h"
#include "ops/support/symbolic.h"

namespace graphkiln {
namespace {

template <auto Function>
void combine(Call& call) {
  const DType dtype = widened_unless_int32(call.in(0).dtype);
  dispatch<float, double, int32_t, int64_t, uint64_t>(dtype, [&]<class T>() {
    map_blocks<T, T>(call.out(), decltype(Function){}, call.in(0), call.in(1));
  });
}

template <auto Function>
void infer_symbols(Inference& rule) {
  // Any other count is expanded. It gets no shape, lest the kernel fold its constants first.
  if (rule.input_count() != 2) return;
  infer_broadcast(rule);
  combine_elements(rule, Function);
}

Op binary(std::string_view name, void (*kernel)(Call&), void (*infer)(Inference&)) {
  return {.name = name,
          .inputs = {2},
          .types = Numbers,
          .flags = KeepsLayout,
          .infer = infer,
          .kernel = kernel};
}

// Checks an integer divisor, and tells if it is -1, by which a processor traps on the least
// integer.
template <class T>
bool only_negates(T divisor) {
  require(divisor != 0, "an integer is divided by zero");
  return std::is_signed_v<T> && divisor == T(-1);
}

constexpr auto quotient = []<class T>(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (only_negates(b)) return negated(a);
  }
  return a / b;
};

// Div truncates and sizes round down, so they agree only without negative numbers.
constexpr auto symbolic_quotient = [](const Dim& a, const Dim& b) {
  if (b == 1) return a;
  if (!a.is_non_negative() || !b.is_non_negative() || b == 0) return Dim::unknown_integer();
  // A constant would be folded, and a divisor that turns out zero would go unnoticed.
  const Dim result = a / b;
  return result.is_constant() && !b.is_constant() ? Dim::unknown() : result;
};

constexpr auto truncated_remainder = []<class T>(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return only_negates(b) ? 0 : a % b;
  } else {
    return std::fmod(a, b);
  }
};

constexpr auto floored_remainder = []<class T>(T a, T b) {
  const T rest = truncated_remainder(a, b);
  if (rest == 0) return T(std::copysign(0.0, b));
  return (rest > 0) == (b > 0) ? rest : rest + b;
};

void infer_mod(Inference& rule) {
  const int64_t mode = rule.attributes.integer("fmod", 0);
  require(mode == 0 || mode == 1, "fmod cannot be ", mode);
  infer_broadcast(rule);
}

void mod(Call& call) {
  (call.attributes.flag("fmod") ? combine<truncated_remainder> : combine<floored_remainder>)(call);
}

constexpr auto integer_power = []<class T, class E>(T base, E exponent) {
  if constexpr (std::is_signed_v<E>) {
    if (exponent < 0) base = quotient(T{1}, base);
  }
  T result = 1;
  for (auto bits = static_cast<uint64_t>(magnitude(exponent)); bits != 0; bits /= 2) {
    if (bits % 2 == 1) result = times(result, base);
    base = times(base, base);
  }
  return result;
};

void infer_pow(Inference& rule) {
  rule.expect(1, Numbers);
  rule.set_shape(broadcast(rule.shape(0), rule.shape(1)));
}

void power(Call& call) {
  const Tensor& base = call.in(0);
  const Tensor& exponent = call.in(1);
  const auto real_power = [](auto x, auto y) { return y == 2 ? x * x : std::pow(x, y); };
  if (is(base.dtype, Integers) && is(exponent.dtype, Integers)) {
    dispatch<int64_t, uint64_t>(widened(base.dtype), [&]<class T>() {
      dispatch<int64_t, uint64_t>(widened(exponent.dtype), [&]<class E>() {
        map_elements<T, E>(call.out(), integer_power, base, exponent);
      });
    });
  } else if (widened(base.dtype) == DType::Float32 && widened(exponent.dtype) == DType::Float32) {
    map_elements<float, float>(call.out(), real_power, base, exponent);
  } else {
    map_elements<double, double>(call.out(), real_power, base, exponent);
  }
}

void infer_prelu(Inference& rule) {
  rule.expect_same_types(0, 1);
  infer_same_shape(rule);
  expect_broadcasts_to(rule.shape(1), rule.shape(0), "the slope");
}

constexpr auto prelu = [](auto x, auto slope) { return x > 0 ? x : times(x, slope); };

void infer_clip(Inference& rule) {
  infer_same_shape(rule);
  for (const size_t bound : {1, 2}) {
    if (!rule.has(bound)) continue;
    rule.expect_same_types(0, bound);
    require(!differ(product(rule.shape(bound)), 1), "a bound has shape ", rule.shape(bound),
            " instead of one element");
  }
}

void clip(Call& call) {
  dispatch_numbers(widened(call.in(0).dtype), [&]<class T>() {
    const auto bound = [&](size_t input, T none) {
      return call.has(input) ? *converted(call.in(input), dtype_of<T>).template as<T>() : none;
    };
    const T low = bound(1, std::numeric_limits<T>::lowest());
    const T high = bound(2, std::numeric_limits<T>::max());
    map_elements<T>(call.out(), [=](T x) { return smaller(larger(x, low), high); }, call.in(0));
  });
}

// All the inputs, combined two at a time.
Value* chain(Builder& b, const std::string& type) {
  Value* result = b.in(0);
  for (size_t i = 1; i < b.node.inputs.size(); ++i) {
    require(b.in(i) != nullptr, "its input ", i, " is missing");
    result = b.op(type, {result, b.in(i)});
  }
  return result;
}

Op variadic(Op op) {
  op.inputs = {1, kMany};
  op.expand = [](Builder& b) {
    if (b.node.inputs.size() != 2) b.replace(chain(b, b.node.type));
  };
  return op;
}

void expand_sum(Builder& b) { b.replace(chain(b, "Add")); }

void expand_mean(Builder& b) {
  Value* count = b.scalar(static_cast<double>(b.node.inputs.size()), b.in(0));
  b.replace(b.op("Div", {chain(b, "Add"), count}));
}

const Operators registered{
    binary("Add", combine<plus>, infer_symbols<[](auto& a, auto& b) { return a + b; }>),
    binary("Sub", combine<minus>, infer_symbols<[](auto& a, auto& b) { return a - b; }>),
    binary("Mul", combine<times>, infer_symbols<[](auto& a, auto& b) { return a * b; }>),
    binary("Div", combine<quotient>, infer_symbols<symbolic_quotient>),
    binary("Mod", mod, infer_mod),
    binary("Pow", power, infer_pow),
    binary("PRelu", combine<prelu>, infer_prelu),
    variadic(
        binary("Min", combine<smaller>, infer_symbols<[](auto& a, auto& b) { return min(a, b); }>)),
    variadic(
        binary("Max", combine<larger>, infer_symbols<[](auto& a, auto& b) { return max(a, b); }>)),
    {.name = "Sum", .inputs = {1, kMany}, .types = Numbers, .expand = expand_sum},
    {.name = "Mean", .inputs = {1, kMany}, .types = Floats, .expand = expand_mean},
    {.name = "Clip",
     .inputs = {1, 3},
     .types = Numbers,
     .flags = KeepsLayout,
     .infer = infer_clip,
     .kernel = clip},
};

}  // namespace
}  // namespace graphkiln
