// Comparisons, selection, and operations on booleans and bits.

#include <cstring>
#include <functional>

#include "ops/core/call.h"
#include "ops/support/map_blocks.h"
#include "ops/support/symbolic.h"

namespace graphkiln {
namespace {

template <auto Function, class... Ts>
void combine(Call& call) {
  dispatch<Ts...>(widened_unless_int32(call.in(0).dtype), [&]<class T>() {
    map_blocks<T, T>(call.out(), decltype(Function){}, call.in(0), call.in(1));
  });
}

// Decides a comparison of symbols by whichever signs their difference may have.
template <auto Compare>
Dim decide(const Dim& a, const Dim& b) {
  const int least = (a - b - 1).is_non_negative() ? 1 : (a - b).is_non_negative() ? 0 : -1;
  const int most = (b - a - 1).is_non_negative() ? -1 : (b - a).is_non_negative() ? 0 : 1;
  for (int sign = least; sign < most; ++sign) {
    if (Compare(sign, 0) != Compare(most, 0)) return Dim::unknown();
  }
  return Compare(most, 0);
}

template <auto Compare>
void infer_comparison(Inference& rule) {
  rule.set_type(0, DType::Bool);
  infer_broadcast(rule);
  combine_elements(rule, &decide<Compare>);
}

template <auto Compare, class... Others>
Op comparison(std::string_view name, int types = Numbers) {
  return {.name = name,
          .inputs = {2},
          .types = types,
          .flags = KeepsLayout,
          .infer = infer_comparison<Compare>,
          .kernel = combine<Compare, float, double, int32_t, int64_t, uint64_t, Others...>};
}

void infer_where(Inference& rule) {
  rule.set_type(0, rule.dtype(1));
  rule.expect_same_types(1, 2);
  rule.set_shape(broadcast(rule.shape(0), broadcast(rule.shape(1), rule.shape(2))));
  auto chosen = broadcast_elements(rule, 1);
  const auto others = broadcast_elements(rule, 2);
  if (!chosen || !others) return;
  auto flags = broadcast_elements(rule, 0);
  if (const Tensor& condition = rule.in(0).constant) {
    const Shape shape = rule.out().concrete_shape().value_or(Shape{});
    flags = to_dims(condition.gathered(condition.layout().broadcast(shape)).to_ints());
  }
  if (!flags) return;
  for (size_t i = 0; i < flags->size(); ++i) {
    if (!(*flags)[i].is_constant()) (*chosen)[i] = Dim::unknown_integer();
    if ((*flags)[i] == 0) (*chosen)[i] = (*others)[i];
  }
  rule.out().elements = std::move(chosen);
}

// `step` is one, or zero for an element that is repeated.
template <class T>
std::array<T, kBlock> block_at(const T* data, int64_t step) {
  std::array<T, kBlock> block;
  if (step == 0) {
    block.fill(*data);
  } else {
    std::memcpy(&block, data, sizeof block);
  }
  return block;
}

template <class T>
void select(Call& call) {
  for_each_run({call.out()}, {{call.in(2)}, {call.in(1)}, {call.in(0)}}, [](const Run& run) {
    const auto* flags = static_cast<const uint8_t*>(run.operands[2]);
    const std::array sources{static_cast<const T*>(run.operands[0]),
                             static_cast<const T*>(run.operands[1])};
    auto* result = static_cast<T*>(run.result);
    int64_t i = 0;
    if constexpr (std::is_integral_v<T>) {
      const auto block = [&]<class Element>(const Element* data, size_t operand) {
        return block_at(data + i * run.steps[operand], run.steps[operand]);
      };
      for (; i + kBlock <= run.count; i += kBlock) {
        const auto chooses = block(flags, 2);
        const auto chosen = block(sources[1], 1);
        auto blend = block(sources[0], 0);
        for (int64_t j = 0; j < kBlock; ++j)
          blend[j] ^= (blend[j] ^ chosen[j]) & -static_cast<T>(chooses[j] != 0);
        std::memcpy(result + i, &blend, sizeof blend);
      }
    }
    for (; i < run.count; ++i) {
      const size_t side = flags[i * run.steps[2]] != 0 ? 1 : 0;
      result[i] = sources[side][i * run.steps[side]];
    }
  });
}

void where(Call& call) {
  if (call.out().dtype == DType::String) return select<std::string>(call);
  switch (size_of(call.out().dtype)) {
    case 1: return select<uint8_t>(call);
    case 2: return select<uint16_t>(call);
    case 4: return select<uint32_t>(call);
    case 8: return select<uint64_t>(call);
    default: return select<std::array<uint64_t, 2>>(call);
  }
}

// Unlike && and ||, these do not branch.
constexpr auto both = [](uint8_t a, uint8_t b) { return (a & b) != 0; };
constexpr auto either = [](uint8_t a, uint8_t b) { return (a | b) != 0; };

template <auto Function>
Op boolean(std::string_view name) {
  return {.name = name,
          .inputs = {2},
          .types = Bools,
          .flags = KeepsLayout,
          .infer = infer_broadcast,
          .kernel = combine<Function, bool>};
}

void logical_not(Call& call) { map_blocks<bool>(call.out(), std::logical_not{}, call.in(0)); }

template <auto Function>
void combine_bits(Call& call) {
  combine<Function, int32_t, int64_t, uint64_t>(call);
}

Op bitwise(std::string_view name, size_t inputs, void (*kernel)(Call&),
           void (*infer)(Inference&) = infer_broadcast) {
  return {.name = name,
          .inputs = {inputs},
          .types = Integers,
          .flags = KeepsLayout,
          .infer = infer,
          .kernel = kernel};
}

void bitwise_not(Call& call) {
  dispatch<int32_t, int64_t, uint64_t>(widened_unless_int32(call.in(0).dtype), [&]<class T>() {
    map_blocks<T>(call.out(), std::bit_not{}, call.in(0));
  });
}

bool shifts_left(const Attributes& attributes) {
  const auto& direction = attributes.get<std::string>("direction");
  require(direction == "LEFT" || direction == "RIGHT", "direction cannot be ", quote(direction));
  return direction == "LEFT";
}

void infer_shift(Inference& rule) {
  shifts_left(rule.attributes);
  infer_broadcast(rule);
}

// A negative count, like one that is too large, shifts everything out.
template <class T>
constexpr uint64_t kBits = 8 * sizeof(T);
constexpr auto shift_left = []<class T>(T x, T by) {
  return T(uint64_t(by) < kBits<T> ? x << by : 0);
};
constexpr auto shift_right = []<class T>(T x, T by) {
  return T(uint64_t(by) < kBits<T> ? x >> by : x >> (kBits<T> - 1) >> 1);
};

void shift(Call& call) {
  const DType dtype = call.in(0).dtype;
  dispatch<uint8_t, int64_t, uint64_t>(
      dtype == DType::UInt8 ? dtype : widened(dtype), [&]<class T>() {
        const auto by = [&](auto function) {
          map_elements<T, T>(call.out(), function, call.in(0), call.in(1));
        };
        shifts_left(call.attributes) ? by(shift_left) : by(shift_right);
      });
}

const Operators registered{
    comparison<std::equal_to{}, bool, std::string>("Equal", Numbers | Bools | Strings),
    comparison<std::less{}>("Less"),
    comparison<std::less_equal{}>("LessOrEqual"),
    comparison<std::greater{}>("Greater"),
    comparison<std::greater_equal{}>("GreaterOrEqual"),
    {.name = "Where",
     .inputs = {3},
     .types = Bools,
     .flags = KeepsLayout,
     .infer = infer_where,
     .kernel = where},
    boolean<both>("And"),
    boolean<either>("Or"),
    boolean<std::not_equal_to{}>("Xor"),
    {.name = "Not",
     .types = Bools,
     .flags = KeepsLayout,
     .infer = infer_same_shape,
     .kernel = logical_not},
    bitwise("BitwiseAnd", 2, combine_bits<std::bit_and{}>),
    bitwise("BitwiseOr", 2, combine_bits<std::bit_or{}>),
    bitwise("BitwiseXor", 2, combine_bits<std::bit_xor{}>),
    bitwise("BitwiseNot", 1, bitwise_not),
    bitwise("BitShift", 2, shift, infer_shift),
};

}  // namespace
}  // namespace graphkiln
